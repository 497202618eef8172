//! Models that see, against transformers, and what the prompt cache makes of images.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow::{Break, Continue};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use siskin::{
    Completion, Device, ErrorKind, Event, Finish, GenerateOptions, Image, LoadOptions, Message,
    Model, Prompt, Sight,
};

use crate::drafters::with_drafter;
use crate::real::installed;
use crate::support::{
    Reference, Siskin, copy_of, edit_json, fixture, gpus, load, read_json, temporary, text,
};

/// The KV cache rounds, and resampling differs from transformers' by one level in a few pixels.
const WORST_ERROR: f32 = 0.004;
const FAMILIES: [&str; 3] = ["gemma4", "qwen35", "qwen4"];

/// A conversation, and transformers' greedy answer.
#[derive(Deserialize)]
struct Case {
    /// Each message's role, pictures and text.
    chat: Vec<(String, Vec<String>, String)>,
    image_tokens: Option<usize>,
    prompt_tokens: usize,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Case {
    fn worst_error(&self, answer: &Completion) -> f32 {
        let errors = answer.logprobs.iter().zip(&self.logprobs).map(|(a, b)| (a.logprob - b).abs());
        errors.fold(0.0, f32::max)
    }

    fn messages(&self) -> Vec<Message> {
        self.chat.iter().map(|(role, names, text)| message(role, names, text)).collect()
    }
}

fn cases(family: &str) -> Vec<Case> {
    Reference::of(&format!("vision/{family}")).get("cases")
}

fn picture(name: &str) -> Image {
    Image::open(fixture(&format!("vision/{name}.png"))).unwrap()
}

fn message(role: &str, pictures: &[impl AsRef<str>], text: &str) -> Message {
    let mut message = Message::new(role, text);
    message.images = pictures.iter().map(|name| picture(name.as_ref())).collect();
    message
}

fn options(device: Device) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.device, options.context, options.memory) = (device, Some(1024), Some(3 << 30));
    (options.vision, options.checkpoints) = (true, true);
    options
}

fn open(family: &str, options: &LoadOptions) -> Model {
    Model::load(fixture(&format!("vision/{family}/hf")), options).unwrap()
}

fn greedy(max_tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.temperature, options.max_tokens, options.logprobs) =
        (Some(0.0), Some(max_tokens), Some(5));
    options.think = Some(false);
    options
}

fn ask(model: &mut Model, messages: &[Message], max_tokens: usize) -> Completion {
    model.generate(Prompt::Chat(messages), &greedy(max_tokens), |_| Continue(())).unwrap()
}

fn bits(answer: &Completion) -> Vec<(u32, u32)> {
    let all = answer.logprobs.iter().flat_map(|it| &it.alternatives);
    all.map(|&(token, logprob)| (token, logprob.to_bits())).collect()
}

fn check(path: &Path, cases: &[Case], device: Device) {
    let mut model = Model::load(path, &options(device)).unwrap();
    for case in cases {
        let answer = ask(&mut model, &case.messages(), case.tokens.len());
        let worst = case.worst_error(&answer);
        let label = format!("{path:?} on {device}, {:?}: {worst}", case.chat[0].1);
        println!("{label}");
        assert_eq!(answer.prompt_tokens, case.prompt_tokens, "{label}");
        assert_eq!(
            Vec::from_iter(answer.logprobs.iter().map(|it| it.token)),
            case.tokens,
            "{label}"
        );
        assert!(worst < WORST_ERROR, "{label}");
    }
}

#[test]
fn tiny_models_see_as_in_transformers() {
    for family in FAMILIES {
        let folder = fixture(&format!("vision/{family}"));
        let forms = ["hf", "mlx", "gguf/model.gguf"].map(|form| folder.join(form));
        for path in forms.iter().take(if family == "qwen4" { 1 } else { 3 }) {
            check(path, &cases(family), Device::Cpu);
        }
    }
}

#[test]
fn those_models_would_show_a_wrong_mask_or_wrong_positions() {
    for (family, key, value) in [
        ("gemma4", "/text_config/use_bidirectional_attention", json!(null)),
        ("qwen35", "/text_config/rope_parameters/mrope_section", json!([4, 0, 0])),
        ("qwen4", "/text_config/rope_parameters/mrope_section", json!([4, 0, 0])),
    ] {
        let (copy, case) = (copy_of(&format!("vision/{family}/hf")), &cases(family)[2]);
        edit_json(copy.path().join("config.json"), |config| {
            *config.pointer_mut(key).unwrap() = value
        });
        let mut model = Model::load(copy.path(), &options(Device::Cpu)).unwrap();
        let worst = case.worst_error(&ask(&mut model, &case.messages(), case.tokens.len()));
        assert!(worst > 2.0 * WORST_ERROR, "{family}: {worst}");
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn tiny_models_see_as_in_transformers_on_the_gpu() {
    for device in gpus() {
        for family in FAMILIES {
            check(&fixture(&format!("vision/{family}/hf")), &cases(family)[2..], device);
        }
    }
}

#[test]
#[ignore = "needs trained models"]
fn smolvlm_agrees_with_transformers() {
    let (mut same, mut other) = (0, 0);
    for case in Reference(read_json(fixture("real-smolvlm.json"))).get::<Vec<Case>>("cases") {
        let mut options = options(Device::Cpu);
        options.image_tokens = case.image_tokens;
        let mut model =
            Model::load(installed("HuggingFaceTB--SmolVLM-256M-Instruct"), &options).unwrap();
        let answer = ask(&mut model, &case.messages(), case.tokens.len());
        assert_eq!(answer.prompt_tokens, case.prompt_tokens);
        // After a token that differs, the two no longer have the same question.
        let shared =
            answer.logprobs.iter().zip(&case.tokens).take_while(|(a, b)| a.token == **b).count();
        println!("{shared} of {} in {:?}", answer.logprobs.len(), answer.text);
        (same, other) = (same + shared, other + usize::from(shared < answer.logprobs.len()));
    }
    assert!(same >= 60 && 100 * same >= 95 * (same + other), "{same} the same, and {other} not");
}

/// The least budget in which the conversation is answered. Its steps are as short as they can be.
fn tightest(family: &str, mut options: LoadOptions, messages: &[Message]) -> (Model, Completion) {
    let plan = open(family, &options).plan().clone();
    if let Some(gpu) = plan.gpu {
        options.gpu_memory = Some(gpu.least_budget_bytes);
    } else {
        options.memory = Some(plan.least_budget_bytes);
    }
    loop {
        let mut model = open(family, &options);
        match model.generate(Prompt::Chat(messages), &greedy(8), |_| Continue(())) {
            Ok(answer) => return (model, answer),
            Err(error) => assert!(error.to_string().contains("LoadOptions::memory"), "{error}"),
        }
        options.memory = options.memory.map(|bytes| bytes + (4 << 20));
    }
}

fn check_same_bits(family: &str, device: Device) {
    let (mut options, second) = (options(device), cases(family)[2].messages());
    options.gpu_memory = (device != Device::Cpu).then_some(1 << 30);
    let cold = ask(&mut open(family, &options), &second, 8);

    let (mut model, tight) = tightest(family, options, &second);
    assert!(bits(&tight) == bits(&cold), "{family}: the budget changed it");
    // The first turn's image comes from the cache, after another conversation has had the slot.
    let first = ask(&mut model, &second[..1], 2);
    ask(&mut model, &[Message::new("user", "Something else. ".repeat(20))], 2);
    let restored = ask(&mut model, &second, 8);
    assert!(
        restored.cached_tokens + 30 > first.prompt_tokens,
        "{family}: {}",
        restored.cached_tokens
    );
    assert!(bits(&restored) == bits(&cold), "{family}: the cache changed it");
}

#[test]
fn an_answer_about_images_has_the_same_bits_in_any_budget_and_from_the_cache() {
    FAMILIES.into_iter().for_each(|family| check_same_bits(family, Device::Cpu));
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn an_answer_about_images_has_the_same_bits_on_the_gpu() {
    for device in gpus() {
        FAMILIES[..2].iter().for_each(|family| check_same_bits(family, device));
    }
}

/// Until drafts have been measured they are taken to pay, so the first step has some.
#[test]
fn a_drafter_changes_no_answer_about_images() {
    let (folder, chat) =
        (with_drafter("vision/qwen35/hf", "qwen35"), cases("qwen35")[2].messages());
    let mut drafting = Model::load(folder.path(), &options(Device::Cpu)).unwrap();
    let mut plain = open("qwen35", &options(Device::Cpu));
    assert_eq!([drafting.plan().drafter, plain.plan().drafter], [Some(true), None]);
    for messages in [&chat[..1], &chat] {
        assert!(bits(&ask(&mut drafting, messages, 40)) == bits(&ask(&mut plain, messages, 40)));
    }
}

#[test]
fn requests_with_images_that_run_together_have_the_bits_that_they_have_in_turn() {
    let line = |(at, name): (usize, &str)| {
        let url =
            format!("data:image/png;base64,{}", BASE64_STANDARD.encode(picture(name).bytes()));
        let text = json!({ "type": "text", "text": "Look. ".repeat(1 + 9 * at) });
        let content = json!([text, { "type": "image_url", "image_url": { "url": url } }]);
        let messages = json!([{ "role": "user", "content": content }]);
        let body = json!({ "messages": messages, "max_tokens": 12, "seed": 1, "logprobs": true, "top_logprobs": 5 });
        let line = json!({ "custom_id": at.to_string(), "method": "POST", "url": "/v1/chat/completions", "body": body });
        format!("{line}\n")
    };
    let (siskin, folder) = (Siskin::new(), temporary());
    let (input, names) = (folder.path().join("input"), ["circle", "word", "circle", "square"]);
    fs::write(&input, String::from_iter(names.into_iter().enumerate().map(line))).unwrap();
    for family in FAMILIES {
        let [in_turn, together] = ["--parallel=1", "--parallel=4"].map(|parallel| {
            let (model, output) =
                (format!("vision/{family}/hf"), folder.path().join(format!("{family}{parallel}")));
            let flags = ["--vision", "--device=cpu", "--context=1024", parallel];
            siskin
                .succeeds(&[&["batch", &model, text(&input), text(&output)], &flags[..]].concat());
            let answer = |line: &str| {
                let mut line: Value = serde_json::from_str(line).unwrap();
                (
                    line["custom_id"].to_string(),
                    line["response"]["body"]["choices"][0]["logprobs"].take(),
                )
            };
            BTreeMap::from_iter(fs::read_to_string(output).unwrap().lines().map(answer))
        });
        assert!(in_turn.len() == 4 && in_turn.values().all(Value::is_object), "{in_turn:?}");
        assert!(in_turn == together, "{family}");
    }
}

#[test]
fn two_images_of_one_size_share_nothing_and_text_is_answered_as_without_the_encoder() {
    for family in FAMILIES {
        let mut model = open(family, &options(Device::Cpu));
        // Gemma gives both as many tokens.
        let [first, second] = ["triangle", "circle"]
            .map(|name| ask(&mut model, &[message("user", &[name], "Look.")], 4));
        assert!(second.cached_tokens < 10 && bits(&first) != bits(&second), "{family}");

        let text = [Message::new("user", "No <|image|> or <|image_pad|> here. ".repeat(12))];
        let mut blind = load(fixture(&format!("vision/{family}/hf")), Device::Cpu);
        assert_eq!([model.plan().vision, blind.plan().vision], [Sight::Loaded, Sight::NotLoaded]);
        assert!(bits(&ask(&mut model, &text, 8)) == bits(&ask(&mut blind, &text, 8)), "{family}");
    }
}

#[test]
fn encoding_shows_progress_and_can_be_cancelled() {
    let (mut model, chat) =
        (open("gemma4", &options(Device::Cpu)), [message("user", &["circle"], "Look.")]);
    let cancelled = model.generate(Prompt::Chat(&chat), &greedy(4), |_| Break(())).unwrap();
    assert_eq!((cancelled.finish, cancelled.generated_tokens), (Finish::Cancelled, 0));

    let mut steps = Vec::new();
    let mut options = greedy(4);
    options.repeat_penalty = Some(1.1);
    let answer = model.generate(Prompt::Chat(&chat), &options, |event| {
        steps.extend(if let Event::Prefill { done, total, .. } = event {
            Some((done, total))
        } else {
            None
        });
        Continue(())
    });
    let total = answer.unwrap().prompt_tokens;
    assert!(
        steps.is_sorted() && steps[0].0 < total / 3 && steps.last() == Some(&(total, total)),
        "{steps:?}"
    );
}

#[test]
fn what_cannot_be_seen_is_refused_with_its_cause() {
    let refusal = |model: &mut Model, message: Message| {
        model.generate(Prompt::Chat(&[message]), &greedy(2), |_| Continue(())).unwrap_err()
    };
    let (mut model, mut damaged) =
        (open("qwen35", &options(Device::Cpu)), Message::new("user", "Look."));
    let mut bytes = fs::read(fixture("vision/word.png")).unwrap();
    bytes[2000..2100].fill(0);
    damaged.images.push(Image::new(bytes, "holed.png").unwrap());
    let error = refusal(&mut model, damaged);
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("holed.png"),
        "{error}"
    );
    assert_eq!(
        refusal(&mut model, message("user", &["triangle"; 4], "")).kind(),
        ErrorKind::ContextFull
    );
    assert_eq!(ask(&mut model, &[message("user", &["circle"; 2], "Look.")], 2).generated_tokens, 2);

    for (path, words) in [
        ("vision/qwen35/hf", "LoadOptions::vision"),
        ("qwen35/model.gguf", "not installed"),
        ("llama/hf", "cannot see"),
    ] {
        let error =
            refusal(&mut load(fixture(path), Device::Cpu), message("user", &["circle"], "Look."));
        assert!(error.to_string().contains(words), "{error}");
    }
}
