//! However an entry's file is changed, it is read only if it is a whole entry, and else rebuilt.

#![no_main]

use std::fs;

use whipcrack_core::cache::Cache;

/// Where some bytes are taken out, how many, and what comes in their place.
type Edit<'a> = (u16, u16, &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (Vec<&[u8]>, &[u8], Vec<Edit>)| {
    let ((key, contents, edits), folder) = (input, tempfile::tempdir().unwrap());
    let cache = Cache::at(folder.path());
    cache.put(&key, contents);
    let path = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&path).unwrap();

    let mut damaged = whole.clone();
    for (start, length, bytes) in edits {
        let start = usize::from(start) % (damaged.len() + 1);
        damaged
            .splice(start..damaged.len().min(start + usize::from(length)), bytes.iter().copied());
    }
    fs::write(&path, &damaged).unwrap();
    let Some(found) = cache.get(&key) else {
        assert_ne!(damaged, whole);
        assert_eq!(cache.get_or_compute(&key, || Ok::<_, ()>(contents.into())).unwrap(), contents);
        return assert_eq!(fs::read(&path).unwrap(), whole);
    };
    // The fuzzer watches comparisons, and so can learn the digest that makes other contents whole.
    cache.put(&key, &found);
    assert_eq!(fs::read(&path).unwrap(), damaged);
    assert_eq!(found == contents, damaged == whole);
});
