//! A workflow as a program for Guile.

use std::io::{Result, Write};

use super::Job;
use super::job::FOLDERS;

const HEAD: &str = include_str!("head.scm");

pub fn write_scheme(jobs: &[Job], out: &mut dyn Write) -> Result<()> {
    write!(out, "{HEAD}")?;
    for Job { networks, recipe, zeroed, prefix } in jobs {
        let [transformer, text_encoder, vae] = [0, 1, 2].map(|n| {
            let folders = Vec::from_iter(FOLDERS[n].iter().map(|folder| string(folder)));
            format!("(model-file {} {})", string(&networks[n]), folders.join(" "))
        });
        let caption = |text: &str, is_zeroed: bool| match is_zeroed {
            true => format!("(zeros (tensor-shape (encode-prompt pipeline {})))", string(text)),
            false => format!("(encode-prompt pipeline {})", string(text)),
        };
        let ([width, height], guidance) = (recipe.size, recipe.guidance);
        let positive = caption(&recipe.prompt, zeroed[0]);
        let negative =
            if guidance == 1.0 { "#f".into() } else { caption(&recipe.negative_prompt, zeroed[1]) };
        write!(
            out,
            r"
(let* ((pipeline (make-pipeline
                  #:transformer {transformer}
                  #:text-encoder {text_encoder}
                  #:vae {vae}))
       (positive {positive})
       (negative {negative})
       (latents (sample pipeline (noise pipeline {width} {height} {}) positive
                        #:negative negative #:guidance {guidance} #:steps {}
                        #:sampler '{} #:schedule '{} #:shift {})))
  (save-png pipeline (decode-latents pipeline latents) (output-file {}))
  (close! pipeline))
",
            recipe.seed,
            recipe.steps,
            recipe.sampler,
            recipe.schedule,
            recipe.shift,
            string(prefix)
        )?;
    }
    Ok(())
}

fn string(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        _ if c.is_control() => format!("\\u{:04x}", u32::from(c)),
        _ => c.into(),
    });
    format!("\"{}\"", String::from_iter(escaped))
}
