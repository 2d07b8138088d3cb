//! What a scheduler decides. That no decision changes a token is conformance's concern.

use serde_json::{Value, json};
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Bytes;

use super::*;
use crate::{BackendChoice, Grammar, Model, Options, Sampling};
use whipcrack_models::tiny::{predictable_model, tiny_model};

fn model(family: &str) -> Model {
    let file = match family {
        "predictable" => predictable_model(300, 0.0),
        _ => tiny_model(family, 300),
    };
    Model::new(Gguf::from_bytes(Bytes::new(file)).unwrap()).unwrap()
}

fn session(family: &str, change: impl FnOnce(&mut Options)) -> Session {
    let (backend, threads) = (BackendChoice::Cpu, Some(1));
    let mut options = Options { backend, threads, sequences: 4, chunk: 64, ..Options::default() };
    change(&mut options);
    Session::new(&model(family), &options).unwrap()
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(3..300)).collect()
}

fn request(prompt: &[&[u32]], max_tokens: usize) -> Request {
    Request { max_tokens: Some(max_tokens), ..Request::new(prompt.concat()) }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Outcome {
    cached: usize,
    tokens: Vec<u32>,
    end: Option<Result<Finish, String>>,
}

fn run<const N: usize>(scheduler: &mut Scheduler<usize>, requests: [Request; N]) -> [Outcome; N] {
    let mut outcomes = [(); N].map(|()| Outcome::default());
    requests.into_iter().zip(0..).for_each(|(request, n)| scheduler.submit(request, n).unwrap());
    while !scheduler.is_idle() {
        let report = |&n: &usize, event| match event {
            Event::Started { cached } => outcomes[n].cached = cached,
            Event::Token { token, .. } => outcomes[n].tokens.push(token),
            Event::Finished(finish) => outcomes[n].end = Some(Ok(finish)),
            Event::Failed(error) => outcomes[n].end = Some(Err(error.to_string())),
        };
        scheduler.step(report).unwrap();
    }
    outcomes
}

/// How much of a prompt is cached, which must be all that is not computed.
fn cached(scheduler: &mut Scheduler<usize>, prompt: &[&[u32]]) -> usize {
    let before = scheduler.statistics().prefilled;
    let [Outcome { cached, .. }] = run(scheduler, [request(prompt, 5)]);
    assert_eq!(
        cached + (scheduler.statistics().prefilled - before) as usize,
        prompt.concat().len()
    );
    cached
}

#[test]
fn requests_that_come_together_share_their_steps_and_their_beginning() {
    let (mut scheduler, system) = (Scheduler::new(session("llama", |_| ())), text(0, 200));
    let outcomes = run(&mut scheduler, [1, 2, 3, 4].map(|n| request(&[&system, &text(n, 9)], 50)));
    assert_eq!(
        outcomes.map(|it| (it.cached, it.tokens.len())),
        [0, 192, 192, 192].map(|n| (n, 50))
    );
    assert!(scheduler.statistics().steps < 56, "{:?}", scheduler.statistics());
}

#[test]
fn a_conversation_computes_only_its_tail_with_sliding_layers_too() {
    for family in ["llama", "gemma3"] {
        let scheduler = &mut Scheduler::new(session(family, |_| ()));
        let [first, second, edited] = &[1, 2, 3].map(|seed| text(seed, 300));
        let turns: [&[&[u32]]; 5] =
            [&[first], &[first, second], &[first, second], &[first, edited], &[first, second]];
        assert_eq!(turns.map(|turn| cached(scheduler, turn)), [0, 300, 599, 256, 599], "{family}");
    }
}

#[test]
fn a_recurrent_model_resumes_near_where_an_agent_branches() {
    let scheduler =
        &mut Scheduler::new(session("qwen35", |it| (it.context, it.chunk) = (Some(8192), 512)));
    // Each turn ends in the token 2.
    let turn = |seed: u64, len: usize| [text(seed, len - 1), vec![2]].concat();
    let [system, question, answer, next, edited] =
        &[(1, 700), (2, 300), (3, 300), (4, 300), (5, 300)].map(|(seed, len)| turn(seed, len));
    let (thinking, other) = (&text(6, 30), &text(7, 30));
    let requests: [(&[&[u32]], usize); 6] = [
        (&[system, question, thinking], 0),
        // Regenerated; then the next turn, with the thinking stripped from the answer.
        (&[system, question, thinking], 960),
        (&[system, question, answer, next, thinking], 960),
        (&[system, question, answer, edited, thinking], 1280),
        (&[system, question, answer, next, other], 1600),
        // Another conversation with the same system prompt.
        (&[system, edited, thinking], 640),
    ];
    for (prompt, expected) in requests {
        assert_eq!(cached(scheduler, prompt), expected);
    }
}

#[test]
fn a_recurrent_model_learns_where_prompts_without_turns_branch() {
    let scheduler =
        &mut Scheduler::new(session("qwen35", |it| (it.context, it.chunk) = (Some(8192), 512)));
    let shared = &text(0, 800);
    let found = [1, 2, 3].map(|seed| cached(scheduler, &[shared, &text(seed, 300)]));
    assert_eq!(found, [0, 512, 768]);
}

#[test]
fn the_prompt_that_was_used_longest_ago_is_cut_back_first() {
    let scheduler = &mut Scheduler::new(session("llama", |it| it.context = Some(8 * PAGE)));
    let [a, b, c] = &[1, 2, 3].map(|seed| text(seed, 3 * PAGE - 9));
    assert_eq!([a, b, a, c, a, b].map(|it| cached(scheduler, &[it])), [0, 0, 182, 0, 182, 128]);
}

#[test]
fn conversations_that_evict_each_other_come_back_from_host_memory() {
    for family in ["llama", "gemma3", "qwen35"] {
        let schedulers = [(0, 8192), (1 << 30, 1024)].map(|(bytes, context)| {
            Scheduler::new(session(family, |options| {
                (options.host_cache, options.context) = (bytes, Some(context));
                options.checkpoints = (bytes > 0).then_some(2);
            }))
        });
        let [mut roomy, mut swapping] = schedulers;
        for (turn, conversation) in (0..3).flat_map(|turn| [0, 1, 2].map(|n| (turn, n))) {
            let mut request = request(&[&text(conversation, 700 + 90 * turn)], 4);
            (request.sampling.temperature, request.sampling.top_k) = (2.0, 64);
            let [[expected], [outcome]] =
                [&mut roomy, &mut swapping].map(|it| run(it, [request.clone()]));
            assert_eq!(outcome, expected, "{family}, turn {turn}");
            assert!(turn == 0 || outcome.cached > 600);
        }
    }
}

#[test]
fn host_memory_keeps_the_latest_prompts_within_its_limit() {
    let with = |bytes: usize| {
        let session = session("llama", |it| (it.host_cache, it.context) = (bytes, Some(8 * PAGE)));
        Scheduler::new(session)
    };
    let [a, b, c] = &[1, 2, 3].map(|seed| text(seed, 8 * PAGE - 9));
    let roomy = &mut with(1 << 30);
    assert_eq!([a, b].map(|it| cached(roomy, &[it])), [0, 0]);
    let one = roomy.session.swapped_bytes();

    let scheduler = &mut with(one * 3 / 2);
    assert_eq!([a, b, c, b, a].map(|it| cached(scheduler, &[it])), [0, 0, 0, 502, 0]);
    assert_eq!(scheduler.session.swapped_bytes(), one);
}

#[test]
fn a_draft_model_reads_a_long_prompt_a_chunk_at_a_time() {
    let [own, draft] = [3, 0].map(|draft| session("llama", |it| it.draft = draft));
    let scheduler = &mut Scheduler::with_draft_model(own, draft);
    // The first token comes from prefill, and nine steps pass before the tenth chunk is read.
    let drafted = [(0, 10), (1, 20)].map(|(seed, tokens)| {
        run(scheduler, [request(&[&text(seed, 600)], tokens)]);
        scheduler.statistics().drafted
    });
    assert!(drafted[0] == 0 && drafted[1] > 0, "{drafted:?}");
}

#[test]
fn a_request_cancelled_in_its_prompt_keeps_what_was_read_and_stops_nobody() {
    let (mut scheduler, long) = (Scheduler::new(session("gemma3", |_| ())), text(0, 600));
    scheduler.submit(request(&[&[5]], 30), 0).unwrap();
    scheduler.submit(request(&[&long], 5), 1).unwrap();
    let mut others = 0;
    while !scheduler.is_idle() {
        scheduler
            .step(|_, event| others += usize::from(matches!(event, Event::Token { .. })))
            .unwrap();
        let has_patience = scheduler.statistics().prefilled < 200;
        // The other request has had a step after each chunk.
        assert!(has_patience || others >= 5);
        scheduler.retain(|&client| client == 0 || has_patience);
    }
    assert_eq!((others, cached(&mut scheduler, &[&long])), (30, 256));
}

#[test]
fn a_request_ends_for_one_of_three_reasons() {
    let scheduler = &mut Scheduler::new(session("llama", |it| it.context = Some(100)));
    let [whole] = run(scheduler, [Request::new(text(0, 90))]);
    let ends = Request { ends: vec![whole.tokens[0]], ..Request::new(text(0, 90)) };
    let requests =
        [ends, request(&[&text(0, 90)], 11), request(&[&[5]], 0), Request::new(text(1, 100))];
    let found = run(scheduler, requests).map(|it| (it.tokens.len(), it.end.unwrap().unwrap()));
    assert_eq!(
        found,
        [(1, Finish::End), (11, Finish::Length), (0, Finish::Length), (1, Finish::Context)]
    );
    assert_eq!((whole.tokens.len(), whole.end), (11, Some(Ok(Finish::Context))));

    let refused = scheduler.submit(Request::new(text(0, 101)), 0);
    assert!(matches!(refused, Err(Error::ContextFull { needed: 101, available: 100 })));
}

#[test]
fn right_drafts_save_steps_and_wrong_ones_become_rare() {
    let work = |draft: &str| {
        let model = session("llama", |it| (it.sequences, it.draft) = (1, 7));
        let mut scheduler = Scheduler::with_draft_model(model, session(draft, |_| ()));
        run(&mut scheduler, [request(&[&text(0, 20)], 400)]);
        scheduler.statistics()
    };
    let (right, wrong) = (work("llama"), work("gemma3"));
    assert!(right.steps < 55 && right.accepted == right.drafted, "{right:?}");
    assert!(wrong.drafted < 20, "{wrong:?}");
}

#[test]
fn the_models_own_drafts_are_accepted_when_right_and_become_rare_when_wrong() {
    let work = |family: &str, temperature: f32, mtp: usize| {
        let mut scheduler = Scheduler::new(session(family, |it| it.mtp = mtp));
        let sampling = Sampling { temperature, seed: 5, ..Sampling::GREEDY };
        let requests =
            [0, 1].map(|n| Request { sampling: sampling.clone(), ..request(&[&text(n, 20)], 400) });
        (run(&mut scheduler, requests), scheduler.statistics())
    };
    for temperature in [0.0, 1.0] {
        let (tokens, right) = work("predictable", temperature, 3);
        assert!(right.steps < 110 && right.accepted == right.drafted, "{right:?}");
        assert_eq!(tokens, work("predictable", temperature, 0).0);
    }
    let (tokens, wrong) = work("qwen35", 0.0, 3);
    assert!((6..80).contains(&wrong.drafted), "{wrong:?}");
    assert_eq!(tokens, work("qwen35", 0.0, 0).0);
}

#[test]
fn a_generation_that_is_dropped_among_accepted_drafts_leaves_no_trace() {
    let logits = |mtp: usize, taken: usize| {
        let mut session = session("predictable", |it| it.mtp = mtp);
        let sequence = session.admit(100, Sampling::GREEDY).unwrap();
        let last = session.generate(&sequence, &text(0, 20)).unwrap().nth(taken).unwrap().unwrap();
        session.decode(&[(&sequence, last)]).unwrap();
        (session.tokens(&sequence).unwrap().to_vec(), session.logits().unwrap())
    };
    (0..7).for_each(|taken| assert_eq!(logits(3, taken), logits(0, taken)));
}

#[test]
fn dry_and_xtc_give_the_same_tokens_alone_in_a_batch_and_with_drafts() {
    let dry_breakers = crate::DryBreakers::new(&model("llama").tokenizer().unwrap(), &["b"]);
    // Three letters make a text that repeats itself, for DRY and for the drafts.
    let logit_bias = b"abc".map(|letter| (3 + u32::from(letter), 30.0)).into();
    let plain = Sampling { temperature: 2.0, seed: 9, logit_bias, ..Sampling::GREEDY };
    let requests = [
        Sampling { dry_multiplier: 2.0, dry_breakers: dry_breakers.unwrap(), ..plain.clone() },
        Sampling { xtc_probability: 0.3, xtc_threshold: 0.001, ..plain.clone() },
        plain,
    ]
    .map(|sampling| Request { sampling, ..request(&[&text(0, 10)], 80) });
    let outcome = |sequences: usize, draft: usize| {
        let session = session("llama", |it| (it.sequences, it.draft) = (sequences, draft));
        let mut scheduler = Scheduler::new(session);
        (run(&mut scheduler, requests.clone()).map(|it| it.tokens), scheduler.statistics().accepted)
    };
    let [(alone, _), (batched, _), (drafted, accepted)] =
        [outcome(1, 0), outcome(3, 0), outcome(2, 7)];
    assert!(
        alone[0] != alone[2] && alone[1] != alone[2] && accepted > 0,
        "{accepted} in {alone:?}"
    );
    assert!(alone == batched && alone == drafted);
}

#[test]
fn a_grammar_is_kept_and_gives_the_same_tokens_on_every_path() {
    let tokenizer = model("llama").tokenizer().unwrap();
    let digits = json!({"type": "string", "pattern": "^[0-9]{70}$"});
    let schema = json!({"type": "array", "items": digits, "minItems": 2, "maxItems": 2});
    let requests = [0, 1, 2].map(|seed| {
        // The bias keeps the model within the grammar for long enough that it runs ahead.
        let logit_bias = vec![(3 + u32::from(b'1'), 14.0), (3 + u32::from(b'2'), 12.0)];
        Request {
            sampling: Sampling { temperature: 1.0, seed, logit_bias, ..Sampling::GREEDY },
            ends: tokenizer.ends().into(),
            grammar: Some(Grammar::json(&tokenizer, &schema).unwrap()),
            ..Request::new(text(0, 10))
        }
    });
    let paths: [fn(&mut Options); 3] = [
        |it| (it.sequences, it.disabled) = (1, vec!["run-ahead".into()]),
        |_| (),
        |it| (it.sequences, it.draft, it.mtp) = (2, 7, 3),
    ];
    let outcomes = ["llama", "qwen35"].map(|family| {
        paths.map(|path| {
            run(&mut Scheduler::new(session(family, path)), requests.clone()).map(|it| it.tokens)
        })
    });
    assert!(
        outcomes.iter().all(|[careful, ahead, drafting]| careful == ahead && careful == drafting)
    );
    for tokens in outcomes.into_iter().flat_map(|[careful, ..]| careful) {
        let (end, text) = tokens.split_last().unwrap();
        let value: Value = tokenizer.decode(text).parse().unwrap();
        assert!(
            tokenizer.ends_generation(*end) && value[1].as_str().unwrap().len() == 70,
            "{value}"
        );
    }
}

#[test]
fn log_probabilities_keep_the_device_ahead_and_a_tie_runs_its_row_again() {
    let outcome = |family: &str, count: usize, disabled: &[&str]| {
        let disabled = disabled.iter().map(|&name| name.into()).collect();
        let mut scheduler = Scheduler::new(session(family, |it| it.disabled = disabled));
        let sampling =
            Sampling { temperature: 8.0, log_probabilities: Some(count), ..Sampling::GREEDY };
        scheduler.submit(Request { sampling, ..request(&[&text(0, 10)], 400) }, ()).unwrap();
        let (mut rated, mut ahead) = (Vec::new(), 0);
        while !scheduler.is_idle() {
            let report = |(): &(), event| {
                if let Event::Token { token, log_probabilities } = event {
                    rated.push((token, log_probabilities.unwrap()));
                }
            };
            scheduler.step(report).unwrap();
            ahead += usize::from(scheduler.batch.is_ahead());
        }
        (rated, ahead, scheduler.statistics().steps)
    };
    for family in ["llama", "qwen35"] {
        let (rated, ahead, steps) = outcome(family, 1, &[]);
        assert_eq!((ahead, steps), (398, 399), "{family}");
        assert_eq!(rated, outcome(family, 1, &["run-ahead"]).0, "{family}");
        // A tiny model's output matrix has equal rows, so its two likeliest tokens tie now and then.
        let (rated, _, steps) = outcome(family, 2, &[]);
        assert!(steps > 399, "{family} ran no row again");
        assert_eq!(rated, outcome(family, 2, &["run-ahead"]).0, "{family}");
    }
}
