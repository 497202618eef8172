//! A server whose model says what a test has scripted.

use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use siskin_engine::Error;
use siskin_model::LocalFolder;
use siskin_runtime::{
    Ending, Epoch, Generation, Job, LoadedModel, Preparer, Registry, Reuse, Served, Task,
    Unavailable,
};
use siskin_server::{
    Access, ModelEntry, Models, PendingLease, Refusal, Residency, Server, Settings, Wanted,
    log_lines_to,
};
use siskin_text::{Text, Tokenizer};

use super::client::{Client, PATIENCE};
use crate::support::{copy_of, edit_json};

pub const VOCABULARY: usize = 460;
/// In a script, these stand for a failed read, and for a wait until the client hangs up.
pub const FAIL: &str = "<bos>";
pub const STALL: &str = "<|turn>";
pub const CACHED: usize = 3;
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

const TEMPLATE: &str = "\
{{ preface }}\
{% for tool in tools or [] %}TOOL {{ tool.function | tojson }};{% endfor %}\
{% for it in messages %}<|turn>{{ it.role }}:\
{% if it.reasoning_content %}<think>{{ it.reasoning_content }}</think>{% endif %}{{ it.content }}\
{% for call in it.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
<turn|>{% endfor %}\
{% if add_generation_prompt %}<|turn>assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}";

pub struct Scripted {
    pub client: Client,
    script: Arc<Mutex<String>>,
    prompts: Receiver<String>,
    log: Receiver<String>,
}

/// It answers to any name.
struct OnlyModel(Arc<LoadedModel>);

impl Models for OnlyModel {
    fn lease(&self, _: &Wanted) -> Result<PendingLease, Refusal> {
        let (sender, pending) = tokio::sync::oneshot::channel();
        drop(sender.send(Ok(self.0.lease())));
        Ok(pending)
    }

    fn retire(&self, _: &str) -> Result<(), Refusal> {
        Ok(())
    }

    fn list(&self) -> Vec<ModelEntry> {
        let Served { name, preparer, .. } = &*self.0.served;
        let loaded = Some(Residency { context: preparer.context, ..Residency::default() });
        vec![ModelEntry { name: name.clone(), loaded, ..ModelEntry::default() }]
    }

    fn resolve(&self, _: &str) -> Result<String, Refusal> {
        Ok(self.0.served.name.clone())
    }

    fn check_health(&self) -> Result<(), Unavailable> {
        Ok(())
    }
}

pub fn text() -> Arc<Text> {
    let folder = copy_of("granite/hf");
    edit_json(folder.path().join("tokenizer.json"), |json| {
        let infill =
            ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"];
        let markers =
            ["<think>", "</think>", "<tool_call>", "</tool_call>"].into_iter().chain(infill);
        for (id, marker) in (451..).zip(markers) {
            json["added_tokens"]
                .as_array_mut()
                .unwrap()
                .push(json!({ "id": id, "content": marker }));
        }
    });
    let tokenizer =
        Tokenizer::from_json(&LocalFolder(folder.path().into()), "tokenizer.json").unwrap().0;
    Arc::new(Text::new(tokenizer, [None, None], Vec::new()).with_template(TEMPLATE.into()))
}

/// Shows logits in which the script's next token is likeliest, and the end of the turn next.
fn play(text: &Text, script: &str, mut tokens: Vec<u32>, generation: &mut Generation) -> Ending {
    let (mut script, end) =
        (text.tokenizer.encode(script).unwrap().into_iter(), text.stop_tokens[0]);
    generation.begin(Reuse { tokens: CACHED.min(tokens.len() - 1), ..Reuse::default() });
    loop {
        let token = script.next().unwrap_or(end);
        if Some(token) == text.tokenizer.id(FAIL) {
            let error =
                siskin_model::Error::io("weights.bin", std::io::Error::other("the disk is gone."));
            return Ending::Failed(Arc::new(Error::Model(error)));
        } else if Some(token) == text.tokenizer.id(STALL) {
            while !generation.is_abandoned() {
                std::thread::sleep(Duration::from_millis(5));
            }
            return Ending::Abandoned;
        }
        // Under a grammar, these close whatever is open.
        let mut logits = vec![0.0; VOCABULARY];
        ["\"", "}", "]"]
            .iter()
            .for_each(|it| logits[text.tokenizer.id(it).unwrap() as usize] = 1.0);
        (logits[end as usize], logits[token as usize]) = (9.0, 10.0);
        match generation.next(&mut logits, &tokens) {
            Some(token) => tokens.push(token),
            None => return Ending::Done,
        }
    }
}

impl Scripted {
    pub fn new() -> Self {
        Self::with(Access::default(), 8)
    }

    pub fn with_system(system: &str) -> Self {
        Self::start(Access::default(), 8, Some(system.into()))
    }

    pub fn with(access: Access, capacity: usize) -> Self {
        Self::start(access, capacity, None)
    }

    fn start(access: Access, capacity: usize, system: Option<String>) -> Self {
        let (listener, text) = (TcpListener::bind("127.0.0.1:0").unwrap(), text());
        let ((prompted, prompts), (logged, log)) = (channel(), channel());
        let scripted = Self {
            client: Client(listener.local_addr().unwrap()),
            script: Arc::default(),
            prompts,
            log,
        };
        let registry = Registry::new();
        let served = Served {
            name: "tiny".into(),
            preparer: Preparer::new(text.clone(), VOCABULARY, 2000),
            thinking: None,
            system,
        };
        let (model, jobs) = LoadedModel::new(served, capacity, Arc::default());
        let script = scripted.script.clone();
        let engine = move || {
            while let Ok(Job::Generate(tokens, mut generation)) = jobs.recv() {
                let show = |&token: &u32| match text.tokenizer.is_added(token) {
                    true => format!(
                        "«{}»",
                        text.tokenizer.spelling(token).unwrap().trim_matches(['<', '>'])
                    )
                    .into_bytes(),
                    false => text.tokenizer.bytes(token),
                };
                drop(
                    prompted.send(
                        String::from_utf8_lossy(&Vec::from_iter(tokens.iter().flat_map(show)))
                            .into_owned(),
                    ),
                );
                let script = script.lock().unwrap().clone();
                let ending = play(&text, &script, tokens, &mut generation);
                generation.end(ending);
            }
        };
        let settings = Settings {
            access,
            keep_alive: Duration::from_millis(200),
            idle_timeout: IDLE_TIMEOUT,
            epoch: Epoch::default(),
            models: Arc::new(OnlyModel(model)),
            manager: None,
        };
        std::thread::spawn(move || {
            let _log = log_lines_to(move |line| drop(logged.send(line.to_string())));
            Server::new(listener, settings).run(registry, std::future::pending(), engine)
        });
        scripted
    }

    pub fn saying(&self, script: &str) -> Client {
        *self.script.lock().unwrap() = script.into();
        self.client
    }

    /// The latest, with its control tokens «thus».
    pub fn prompt(&self) -> String {
        let first = self.prompts.recv_timeout(PATIENCE).unwrap();
        self.prompts.try_iter().last().unwrap_or(first)
    }

    pub fn wait_for_log(&self, text: &str) {
        while !self.log.recv_timeout(PATIENCE).unwrap().contains(text) {}
    }
}
