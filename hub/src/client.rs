//! The Hub's HTTP interface: listing a repository, and downloads that resume.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use ring::digest;
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};
use whipcrack_core::gguf::Gguf;

use super::{Error, Settings, is_plain};

/// How often a request is made again when the Hub limits their rate.
const RETRIES: usize = 3;
/// The Hub counts requests in windows of five minutes, so no wait need be longer.
const LONGEST_WAIT: u64 = 300;
/// The first bytes of a file that are fetched, in turn, until they hold its header.
const HEADER_BYTES: [u64; 5] = [1 << 16, 4 << 20, 16 << 20, 64 << 20, 192 << 20];

pub struct Client<'a> {
    settings: &'a Settings,
    agent: Agent,
}

/// A repository's newest revision, under the Hub's field names.
#[derive(Deserialize)]
pub struct Listing {
    /// The repository's current name, which differs from the requested one if it was renamed.
    pub id: String,
    pub sha: String,
    pub siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
pub struct Sibling {
    pub rfilename: String,
}

/// A file on the Hub.
pub struct Remote {
    url: String,
    /// Identifies its contents, and so names it in the cache.
    pub etag: String,
    size: u64,
    /// Whether the ETag is the SHA-256 of the contents, as the Hub's is for large files.
    hashed: bool,
    resumable: bool,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        // ring needs only a C compiler, and builds in a fraction of the default provider's time.
        #[expect(deprecated, reason = "its one lack is post-quantum key exchange")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .user_agent(concat!("whipcrack/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_global(Some(settings.query_timeout));
        Self { settings, agent: config.build().into() }
    }

    /// Unless it is `patient`, it fails when the Hub asks it to wait.
    pub fn list(&self, id: &str, patient: bool) -> Result<Listing, Error> {
        let url = &format!("{}/api/models/{id}/revision/main", self.settings.endpoint);
        let retries = if patient { RETRIES } else { 0 };
        let body = self.call(url, retries, || self.agent.get(url))?.body_mut().read_to_vec();
        let body = body.map_err(|e| Error::network(url, e))?;
        let listing = serde_json::from_slice::<Listing>(&body).ok().filter(|l| is_plain(&l.sha));
        listing.ok_or_else(|| Error::network(url, "the answer is not a list of files"))
    }

    pub fn describe(&self, id: &str, commit: &str, file: &str) -> Result<Remote, Error> {
        let url = self.url(id, commit, file);
        // The Hub redirects to storage, and describes large files in the redirection itself.
        let mut head =
            self.call(&url, RETRIES, || self.agent.head(&url).config().max_redirects(0).build())?;
        let linked = header(&head, "x-linked-etag").map(String::from);
        if head.status().is_redirection() && header(&head, "x-linked-size").is_none() {
            head = self.call(&url, RETRIES, || self.agent.head(&url))?;
        }
        let etag = linked.as_deref().or(header(&head, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
        let size = header(&head, "x-linked-size").or(header(&head, "content-length"));
        let Some(size) = size.and_then(|size| size.parse().ok()).filter(|_| is_plain(&etag)) else {
            return Err(Error::network(&url, "the answer lacks the file's size or tag"));
        };
        let hashed = linked.is_some() && etag.len() == 64;
        let resumable = linked.is_some() || header(&head, "accept-ranges") == Some("bytes");
        Ok(Remote { url, etag, size, hashed, resumable })
    }

    /// A GGUF file with zeros for weights, from as little of it as can be fetched.
    pub fn header(&self, id: &str, commit: &str, file: &str) -> Option<Gguf> {
        let (url, deadline) = (self.url(id, commit, file), self.settings.download_timeout);
        let mut start = Vec::new();
        for end in HEADER_BYTES {
            let response =
                self.get(&url, &format!("{}-{}", start.len(), end - 1), Some(deadline)).ok()?;
            if response.status() != 206 {
                start.clear();
            }
            let body = response.into_body().into_reader();
            body.take(end - start.len() as u64).read_to_end(&mut start).ok()?;
            if let Some(header) = Gguf::from_header(&start).ok()? {
                return Some(header);
            }
        }
        None
    }

    /// Completes the file at `partial`, reconnecting for as long as each attempt makes progress.
    pub fn download(
        &self,
        remote: &Remote,
        partial: &Path,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<(), Error> {
        let file = File::options().write(true).create(true).truncate(false).open(partial);
        let file = file.map_err(Error::at(partial))?;
        let length = || file.metadata().map(|metadata| metadata.len()).map_err(Error::at(partial));
        while length()? < remote.size {
            let start = length()?;
            match self.extend(remote, (&file, partial), start, progress) {
                Ok(()) | Err(Error::Network { .. }) if length()? > start => {}
                Ok(()) => return Err(Error::network(&remote.url, "the download stopped short")),
                Err(error) => return Err(error),
            }
        }
        file.sync_all().map_err(Error::at(partial))?;
        if length()? > remote.size || remote.hashed && sha256(partial)? != remote.etag {
            fs::remove_file(partial).map_err(Error::at(partial))?;
            return Err(Error::network(&remote.url, "the download was damaged, and is discarded"));
        }
        Ok(())
    }

    /// Appends what one request brings, from byte `done` on.
    fn extend(
        &self,
        remote: &Remote,
        (mut file, path): (&File, &Path),
        mut done: u64,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<(), Error> {
        // A request has a deadline, not an idle timeout. One that expires is simply resumed.
        let deadline = remote.resumable.then_some(self.settings.download_timeout);
        let response = self.get(&remote.url, &format!("{done}-"), deadline)?;
        if response.status() != 206 {
            file.set_len(0).map_err(Error::at(path))?;
            done = 0;
        }
        // Windows cannot cut a file that was opened for appending.
        file.seek(SeekFrom::Start(done)).map_err(Error::at(path))?;
        let mut body = response.into_body().into_reader().take(remote.size - done);
        let mut buffer = vec![0; 1 << 16];
        loop {
            progress(done, remote.size);
            match body.read(&mut buffer).map_err(|e| Error::network(&remote.url, e))? {
                0 => return Ok(()),
                count => {
                    file.write_all(&buffer[..count]).map_err(Error::at(path))?;
                    done += count as u64;
                }
            }
        }
    }

    fn url(&self, id: &str, commit: &str, file: &str) -> String {
        format!("{}/{id}/resolve/{commit}/{}", self.settings.endpoint, escape(file))
    }

    fn get(
        &self,
        url: &str,
        range: &str,
        deadline: Option<Duration>,
    ) -> Result<Response<Body>, Error> {
        let request = || self.agent.get(url).header("range", format!("bytes={range}"));
        self.call(url, RETRIES, || request().config().timeout_global(deadline).build())
    }

    fn call(
        &self,
        url: &str,
        retries: usize,
        request: impl Fn() -> RequestBuilder<WithoutBody>,
    ) -> Result<Response<Body>, Error> {
        let authorized = match &self.settings.token {
            Some(token) => request().header("authorization", format!("Bearer {token}")),
            None => request(),
        };
        let response = authorized.call().map_err(|error| Error::network(url, error))?;
        match response.status().as_u16() {
            ..=399 => Ok(response),
            status @ (401 | 403 | 404) => Err(Error::Refused { url: url.into(), status }),
            429 if retries > 0 => {
                let seconds = wait(&response);
                tracing::warn!("{}; waiting {seconds} s", Error::RATE_LIMIT);
                thread::sleep(Duration::from_secs(seconds));
                self.call(url, retries - 1, request)
            }
            429 => Err(Error::network(url, Error::RATE_LIMIT)),
            status => Err(Error::network(url, ureq::Error::StatusCode(status))),
        }
    }
}

/// The seconds until more requests are allowed: `Retry-After`, or else `t` in the Hub's `RateLimit`.
fn wait(response: &Response<Body>) -> u64 {
    let reset =
        || header(response, "ratelimit")?.split(';').find_map(|it| it.trim().strip_prefix("t="));
    let stated =
        [header(response, "retry-after"), reset()].into_iter().find_map(|it| it?.parse().ok());
    stated.unwrap_or(10).min(LONGEST_WAIT)
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A file's name as the path of a URL.
fn escape(name: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte);
    name.bytes()
        .map(|b| if plain(b) { char::from(b).into() } else { format!("%{b:02X}") })
        .collect()
}

fn sha256(path: &Path) -> Result<String, Error> {
    let mut file = File::open(path).map_err(Error::at(path))?;
    let (mut hash, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut buffer).map_err(Error::at(path))? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
