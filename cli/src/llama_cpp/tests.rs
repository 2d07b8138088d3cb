use clap::{CommandFactory, Parser};

use super::row::Kind;
use super::*;
use crate::Cli;

fn translate(line: &str, variables: &[(&str, &str)]) -> Result<Translation, String> {
    let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
    Translation::new(Cli::command(), line.split(' ').map(OsString::from), variable)
        .map_err(|error| error.to_string())
}

#[track_caller]
fn words(line: &str, variables: &[(&str, &str)]) -> String {
    let words = translate(line, variables).unwrap().words;
    if let Err(error) = Cli::try_parse_from(&words) {
        panic!("{words:?}: {error}");
    }
    words[1..].join(" ".as_ref()).into_string().unwrap()
}

#[test]
fn flags_are_respelled_but_values_are_not() {
    for (theirs, ours) in [
        ("whip run -hf a/b -p -ub -ub 7", "run --hf-repo=a/b --prompt=-ub --ubatch-size=7"),
        ("whip -v run -m a -f - -n5 -s-1", "-v run --model=a --file=- --n-predict=5 --seed=-1"),
        ("whip chat -m a -fa --min_p=0 -fa on -t -1", "chat --model=a --min-p=0 --threads=-1"),
        ("whip chat -m a -c 1 -np 2 -c 2", "chat --model=a --ctx-size=1 --ctx-size=2"),
        ("whip serve -m a -dev CUDA1", "serve --model=a --backend=cuda --device=1"),
        ("whip serve -m a -ctk q5_0 --mirostat 0", "serve --model=a --cache-type-k=q8_0"),
        ("whip bench -m a -r 2 -embd 0 -fa 0,1", "bench --model=a --repetitions=2"),
        ("whip bench -m a -p 1-3,8-32*2", "bench --model=a --n-prompt=1,2,3,8,16,32"),
        ("whip bench -m a --peer b -- -fa 0", "bench --model=a --peer=b -- -fa 0"),
        ("whip serve -m a --list-devices", "devices"),
        ("/bin/llama-server -m a --jinja", "serve --model=a"),
        ("llama-server.exe -m a", "serve --model=a"),
        ("whip run -m a -p b -cnv", "chat --model=a --prompt=b"),
        ("whip chat -m a -p b -no-cnv", "run --raw --temp=0.8 --model=a --prompt=b"),
        (
            "whip chat -m a --rope-freq-scale 0.25",
            "chat --model=a --override-kv=.rope.scaling.factor=float:4",
        ),
    ] {
        assert_eq!(words(theirs, &[]), ours);
    }
    let preset = words("whip serve --fim-qwen-7b-spec", &[]);
    assert!(preset.contains("Coder-7B-Q8_0") && preset.contains("Coder-0.5B-Q8_0"), "{preset}");
}

#[test]
fn escapes_are_on_only_when_asked_for() {
    let prompt = |line: &str| words(&format!(r"{line} -m a\n -p a\n\x41\\n\q\x4"), &[]);
    for line in ["whip run -e", "llama-cli", "whip chat -no-cnv"] {
        assert!(prompt(line).ends_with("--model=a\\n --prompt=a\nA\\n\\q\\x4"), "{line}");
    }
    for line in ["whip run", "llama-cli --no-escape"] {
        assert!(prompt(line).ends_with(r"--prompt=a\n\x41\\n\q\x4"), "{line}");
    }
    assert_eq!(unescaped(r"\xc3\xa9é\"), r"éé\");
}

#[test]
fn variables_give_way_to_flags() {
    let variables = [
        ("LLAMA_ARG_MODEL", "a"),
        ("LLAMA_ARG_CTX_SIZE", "9"),
        ("LLAMA_ARG_THREADS", ""),
        ("LLAMA_ARG_EMBEDDINGS", "false"),
        ("LLAMA_API_KEY", ""),
    ];
    assert_eq!(words("whip serve", &variables), "serve --model=a --ctx-size=9 --api-key=");
    assert_eq!(words("whip chat -hf b -c 1", &variables), "chat --hf-repo=b --ctx-size=1");
    assert_eq!(words("whip bench -m b", &variables), "bench --model=b");
    let refusal = translate("whip serve", &[("LLAMA_ARG_RPC", "a")]).unwrap_err();
    assert!(refusal.contains("LLAMA_ARG_RPC is not supported"), "{refusal}");
}

#[test]
fn a_refusal_names_the_flag_as_it_was_given() {
    for (flags, cause) in [
        ("serve -nxyz 1", "there is no flag -nxyz"),
        ("run --audio a", "--audio is not supported. A model takes only text and images"),
        ("serve --typical-p 0.9", "--typical-p 0.9 is not supported"),
        ("serve --samplers temperature;top_k;top_p;min_p", "The order is always"),
        ("serve -dev SYCL0", "Name devices as in"),
        ("serve -ngl -c 1", "-ngl needs a value"),
        ("bench -p 1-9+0", "a range must rise"),
        ("bench -p 9-1", "a range must rise"),
    ] {
        let refusal = translate(&format!("whip {flags}"), &[]).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    translate("whip serve --samplers dry;top_k;typ_p;top_p;min_p;temperature", &[]).unwrap();
}

/// So no row promises a flag that no command has, or hides behind another.
#[test]
fn every_name_reaches_its_row_in_some_command() {
    let mut whip = Cli::command();
    whip.build();
    for (row, flag) in table::flags() {
        for name in flag.names() {
            let finds =
                |command: &&Command| table::find(command, name).is_some_and(|it| it.1 == flag);
            let command = whip.get_subcommands().find(finds).expect(name);
            let arity = own(command, flag.name()).map(|arg| arg.get_action().takes_values());
            assert!(arity.is_none_or(|takes| takes == flag.takes_value()), "{name}");
            assert!(row.kind == Kind::Honoured || !row.note.is_empty(), "{name}");
        }
    }
}
