use std::fs;
use std::ops::ControlFlow::{Break, Continue};
use std::path::Path;

use serde_json::json;
use siskin::{
    Completion, Device, Draft, Event, Finish, GenerateOptions, LoadOptions, Message, Model, Prompt,
    Routing, Tool, ToolCall, ToolChoice,
};

use crate::support::{FAMILIES, Reference, Siskin, copy_of, edit_json, fixture, load, text};

/// The settings that transformers made the reference answer with.
fn options() -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.repeat_penalty) = (Some(30), Some(1.5));
    options.temperature = Some(0.0);
    options
}

fn chat() -> Vec<Message> {
    vec![Message::new("system", "Be brief. "), Message::new("user", "Where do siskins nest?")]
}

fn generate(model: &mut Model, prompt: Prompt, options: &GenerateOptions) -> Completion {
    let (mut reasoning, mut answer) = (String::new(), String::new());
    let completion = model.generate(prompt, options, |event| {
        match event {
            Event::Reasoning(text) => reasoning += text,
            Event::Text(text) => answer += text,
            _ => {}
        }
        Continue(())
    });
    let completion = completion.unwrap();
    assert_eq!((&reasoning, &answer), (&completion.reasoning, &completion.text));
    completion
}

/// A random model writes broken bytes, which decoders replace in different numbers.
fn letters(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphabetic).collect()
}

#[test]
fn a_greedy_answer_is_the_one_that_transformers_gives() {
    // Gemma's decoder in transformers replaces the letters beside a broken byte too.
    for family in FAMILIES.into_iter().filter(|family| !family.starts_with("gemma4")) {
        let (reference, mut model) =
            (Reference::of(family), load(fixture(family).join("hf"), Device::Cpu));
        let completion = generate(&mut model, Prompt::Chat(&chat()), &options());
        assert_eq!(completion.prompt_tokens, reference.get::<Vec<u32>>("chat_tokens").len());
        assert_eq!(letters(&completion.text), letters(reference.get("answer")), "{family}");
    }
}

#[test]
fn an_answer_ends_at_a_stop_string_a_stop_token_or_the_end_of_the_context() {
    let mut model = load(fixture("granite/hf"), Device::Cpu);
    let whole = generate(&mut model, Prompt::Chat(&chat()), &options()).text;
    let mut stopping = options();
    stopping.stop = vec![whole.chars().skip(12).take(6).collect()];
    let stopped = generate(&mut model, Prompt::Chat(&chat()), &stopping);
    assert_eq!(
        (&*stopped.text, stopped.finish),
        (whole.split(&stopping.stop[0]).next().unwrap(), Finish::StopString)
    );

    let full = generate(&mut model, Prompt::Raw(&"<bos>".repeat(1022)), &options());
    assert_eq!((full.finish, full.generated_tokens), (Finish::ContextFull, 3));

    let eager = copy_of("granite/hf");
    edit_json(eager.path().join("generation_config.json"), |json| {
        json["eos_token_id"] = (0..451).collect()
    });
    let ended = generate(&mut load(eager.path(), Device::Cpu), Prompt::Chat(&chat()), &options());
    assert_eq!((&*ended.text, ended.finish), ("", Finish::EndOfTurn));
}

#[test]
fn sampling_defaults_come_from_the_model_and_a_seed_repeats_them() {
    let warm = copy_of("granite/hf");
    edit_json(warm.path().join("generation_config.json"), |json| {
        (json["do_sample"], json["temperature"]) = (true.into(), 20.0.into());
    });
    let mut model = load(warm.path(), Device::Cpu);
    let mut answer = |seed, temperature| {
        let mut options = options();
        (options.seed, options.temperature) = (Some(seed), temperature);
        generate(&mut model, Prompt::Chat(&chat()), &options).text
    };
    assert_eq!(answer(1, None), answer(1, Some(20.0)));
    assert_ne!(answer(1, None), answer(2, None));
    assert_eq!(answer(1, Some(0.0)), answer(2, Some(0.0)));
}

#[test]
fn kept_kv_gives_the_answer_of_a_cold_run() {
    let prose = fs::read_to_string(fixture("prose.txt")).unwrap();
    let second = format!("{}and then", &prose[..150]);
    for family in FAMILIES {
        let path = fixture(family).join("hf");
        let cold = generate(&mut load(&path, Device::Cpu), Prompt::Raw(&second), &options());

        let mut model = load(&path, Device::Cpu);
        // A delta net has overwritten what a rewind would need, and so has a ring after a while.
        let recurrent = ["qwen3next", "qwen35", "qwen35moe", "qwen4"];
        let rings = ["gemma4", "gemma4dense", "gemma4small", "gptoss", "mistral", "deepseek4"];
        let forgetful = [&recurrent[..], &rings].concat();
        for (first, forgetful) in [(&prose[..200], &recurrent[..]), (&prose[..900], &forgetful)] {
            generate(&mut model, Prompt::Raw(first), &options());
            let warm = generate(&mut model, Prompt::Raw(&second), &options());
            let rewinds = !forgetful.contains(&family);
            assert_eq!((&warm.text, warm.cached_tokens > 20), (&cold.text, rewinds), "{family}");
        }

        let cancelled =
            model.generate(Prompt::Raw(&prose[9..900]), &options(), |_| Break(())).unwrap();
        assert_eq!((cancelled.finish, cancelled.generated_tokens), (Finish::Cancelled, 0));
        assert_eq!(generate(&mut model, Prompt::Raw(&second), &options()).text, cold.text);
    }
}

/// Spells each token as its id, but for Gemma's markers. Every chat is then the same tokens,
/// which end by opening the reasoning.
fn spell_by_id(model: &Path, close: Option<&str>) {
    let token = |id: u32| match format!("{id};") {
        _ if id == 2 => json!({ "id": id, "content": "<|channel>" }),
        name if Some(&*name) == close => json!({ "id": id, "content": "<channel|>" }),
        name => json!({ "id": id, "content": name }),
    };
    edit_json(model.join("tokenizer.json"), |json| {
        json["added_tokens"] = (0..451).map(token).collect();
        (json["model"]["vocab"], json["model"]["merges"]) = (json!({}), json!([]));
    });
    fs::write(model.join("chat_template.jinja"), "0;<|channel>").unwrap();
}

#[test]
fn reasoning_comes_apart_from_the_answer_except_after_a_raw_prompt() {
    let folder = copy_of("gemma4/hf");
    spell_by_id(folder.path(), None);
    let whole = generate(&mut load(folder.path(), Device::Cpu), Prompt::Chat(&chat()), &options());
    let tokens = Vec::from_iter(whole.text.split_inclusive(';'));
    let close = (2..tokens.len() - 1).find(|&at| !tokens[..at].contains(&tokens[at])).unwrap();
    spell_by_id(folder.path(), Some(tokens[close]));

    let mut model = load(folder.path(), Device::Cpu);
    let raw = generate(&mut model, Prompt::Raw("0;<|channel>"), &options());
    let (reasoning, answer) = raw.text.split_once("<channel|>").unwrap();
    assert_eq!((&*raw.reasoning, reasoning), ("", &*tokens[..close].concat()));
    let split = generate(&mut model, Prompt::Chat(&chat()), &options());
    assert_eq!((&*split.reasoning, &*split.text), (reasoning, answer));

    let run = |max_tokens| {
        let flags =
            ["--device=cpu", "--quiet", "--temperature=0", "--repeat-penalty=1.5", "--max-tokens"];
        let arguments = [&["run", text(folder.path()), "Hi"], &flags[..], &[max_tokens]].concat();
        Siskin::new().run_with_input(&arguments, b"")
    };
    let outcome = run("30");
    assert_eq!(
        (outcome.stderr, outcome.stdout),
        (format!("{reasoning}\n\n"), format!("{answer}\n"))
    );
    assert!(run("1").stderr.contains("still reasoning"));
}

/// Whether a step verifies a draft depends on timing, but the answer must not.
#[test]
fn an_answer_that_repeats_itself_is_the_same_with_and_without_drafts_under_a_grammar_too() {
    let repeats = json!({ "const": "the siskin sings; ".repeat(12) }).to_string();
    for family in ["gemma4", "qwen35moe"] {
        for (temperature, schema) in [(0.0, None), (1.0, None), (1.0, Some(repeats.clone()))] {
            let answer = |draft| {
                let mut loading = LoadOptions::default();
                (loading.device, loading.draft) = (Device::Cpu, draft);
                let mut model = Model::load(fixture(family).join("hf"), &loading).unwrap();
                let mut options = GenerateOptions::default();
                (options.max_tokens, options.seed) = (Some(200), Some(3));
                (options.temperature, options.json_schema) = (Some(temperature), schema.clone());
                generate(&mut model, Prompt::Chat(&chat()), &options)
            };
            let (drafted, plain) = (answer(Draft::Auto), answer(Draft::Off));
            assert_eq!(plain.drafted_tokens, 0);
            assert_eq!(
                (drafted.text, drafted.reasoning, drafted.finish, drafted.generated_tokens),
                (plain.text, plain.reasoning, plain.finish, plain.generated_tokens),
            );
        }
    }
}

#[test]
fn cached_routing_sways_only_decoding_and_says_that_it_is_on() {
    let model = "gemma4/model.gguf";
    let (siskin, flags) = (Siskin::new(), ["--device=cpu", "--context=512"]);
    let plan = siskin.json(&[&["plan", model, "--json"][..], &flags].concat());
    assert_eq!(plan["routing"], "exact");
    let plan = siskin.json(&[&["plan", model, "--json", "--routing=cached"][..], &flags].concat());
    assert_eq!(plan["routing"], "cached");
    assert!(plan["device"].as_str().unwrap().ends_with("with cached routing"));

    let tokens = Reference::of("gemma4").get::<Vec<u32>>("tokens");
    let score = |routing, batch| {
        let mut loading = LoadOptions::default();
        (loading.device, loading.routing) = (Device::Cpu, routing);
        Model::load(fixture(model), &loading).unwrap().score(&tokens, batch).unwrap()
    };
    // The cache starts empty, so the experts of the first tokens are preferred from then on.
    assert_ne!(score(Routing::Cached, Some(1)), score(Routing::Exact, Some(1)));
    assert_eq!(score(Routing::Cached, None), score(Routing::Exact, None));
}

#[test]
fn warming_fills_the_cache_so_that_an_answer_reads_nothing() {
    let mut model = load(fixture("granite/hf"), Device::Cpu);
    model.warm(|| true).unwrap();
    assert_eq!(generate(&mut model, Prompt::Chat(&chat()), &options()).hit_rate, 1.0);
    let mut cold = load(fixture("granite/hf"), Device::Cpu);
    let [warm, cold] = [&mut model, &mut cold]
        .map(|model| generate(model, Prompt::Raw("Other words"), &options()).read_bytes);
    assert!(warm == 0 && cold > 0, "{warm}, {cold}");
}

#[test]
fn tokens_are_continued_as_their_text_is_with_the_logprobs_that_scoring_gives() {
    let (mut model, mut options) = (load(fixture("granite/hf"), Device::Cpu), options());
    options.logprobs = Some(2);
    let mut tokens = model.tokenize("Where do siskins nest?").unwrap();
    let of_text = generate(&mut model, Prompt::Raw("Where do siskins nest?"), &options);
    let Completion { text, logprobs, .. } = generate(&mut model, Prompt::Tokens(&tokens), &options);
    assert!(text == of_text.text && logprobs == of_text.logprobs && logprobs.len() > 5);

    let first = tokens.len() - 1;
    tokens.extend(logprobs.iter().map(|it| it.token));
    let score = model.score(&tokens, None).unwrap();
    assert_eq!(Vec::from_iter(logprobs.iter().map(|it| it.logprob)), score.logprobs[first..]);
    assert_eq!(Vec::from_iter(logprobs.iter().map(|it| it.alternatives[0].0)), score.top[first..]);
}

#[test]
fn tools_and_tokens_that_cannot_be_used_are_refused_by_name() {
    let (mut model, chat) = (load(fixture("granite/hf"), Device::Cpu), chat());
    let mut refuses = |prompt, change: fn(&mut GenerateOptions), words: &str| {
        let mut options = options();
        change(&mut options);
        let error = model.generate(prompt, &options, |_| Continue(())).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    };
    refuses(Prompt::Tokens(&[9999]), |_| {}, "9999");
    refuses(Prompt::Tokens(&[]), |_| {}, "empty");
    refuses(Prompt::Raw("a"), |it| it.tools.push(Tool::new("f", "", "{}")), "Prompt::Chat");
    refuses(Prompt::Chat(&chat), |it| it.tools.push(Tool::new("f", "", "[")), "Tool::parameters");
    refuses(Prompt::Chat(&chat), |it| it.tool_choice = ToolChoice::Required, "tool_choice");
    refuses(Prompt::Chat(&chat), |it| it.logprobs = Some(21), "logprobs");
}

#[test]
#[ignore = "needs trained models"]
fn granite_calls_a_tool_and_answers_with_its_result() {
    let mut model = load(crate::real::installed("granite"), Device::Cpu);
    let parameters = json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] });
    let mut options = GenerateOptions::default();
    (options.temperature, options.max_tokens) = (Some(0.0), Some(60));
    options.tools.push(Tool::new(
        "get_weather",
        "Get the current weather in a city.",
        parameters.to_string(),
    ));
    let mut chat = vec![Message::new("user", "What is the weather in Boston right now?")];
    let first = generate(&mut model, Prompt::Chat(&chat), &options);
    assert_eq!(first.calls, [ToolCall::new("get_weather", r#"{"city":"Boston"}"#)]);
    assert_eq!(first.finish, Finish::ToolCalls);

    chat.extend([first.message(), Message::new("tool", r#"{"celsius": 17}"#)]);
    let second = generate(&mut model, Prompt::Chat(&chat), &options);
    assert!(second.text.contains("17") && second.calls.is_empty(), "{second:?}");
}
