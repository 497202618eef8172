use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::Value;
use siskin::{Device, LoadOptions, Model, Score};
use siskin_cuda::Card;
use siskin_gpu::Adapter;
use siskin_wgpu::Portable;
use tempfile::TempDir;

pub const FAMILIES: [&str; 16] = [
    "gemma4",
    "gemma4dense",
    "gemma4small",
    "granite",
    "qwen3",
    "qwen3moe",
    "qwen3next",
    "qwen35",
    "qwen35moe",
    "qwen4",
    "gptoss",
    "llama",
    "mistral",
    "glm",
    "glm5",
    "deepseek4",
];
/// mlx-lm lacks these, or computes them otherwise than transformers.
pub const WITHOUT_MLX: [&str; 3] = ["qwen4", "glm5", "deepseek4"];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// What transformers and mlx-lm made of a model.
pub struct Reference(pub Value);

impl Reference {
    pub fn of(family: &str) -> Self {
        Self(read_json(fixture(family).join("reference.json")))
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> T {
        T::deserialize(&self.0[key]).unwrap()
    }

    pub fn compare(&self, form: &str, score: &Score) -> Agreement {
        let expected = Self(self.0[form].clone());
        let (logprobs, top): (Vec<f32>, Vec<u32>) = (expected.get("logprobs"), expected.get("top"));
        assert_eq!(score.logprobs.len(), logprobs.len());
        let errors = || logprobs.iter().zip(&score.logprobs).map(|(a, b)| (a - b).abs());
        Agreement {
            mean_error: errors().sum::<f32>() / top.len() as f32,
            worst_error: errors().fold(0.0, f32::max),
            same_top: top.iter().zip(&score.top).filter(|(a, b)| a == b).count() as f32
                / top.len() as f32,
        }
    }
}

#[derive(Debug)]
pub struct Agreement {
    pub mean_error: f32,
    pub worst_error: f32,
    pub same_top: f32,
}

/// The first GPU of each driver, and how to ask for it. There must be one.
pub fn adapters() -> Vec<(Device, Box<dyn Adapter>)> {
    let mut all = Vec::<(Device, Box<dyn Adapter>)>::new();
    if let Some(card) = Card::all().unwrap_or_default().into_iter().next() {
        all.push((Device::Cuda(0), Box::new(card)));
    }
    let portable = if cfg!(target_vendor = "apple") { Device::Metal } else { Device::Vulkan };
    if let Some(adapter) = Portable::all().into_iter().next() {
        all.push((portable(0), Box::new(adapter)));
    }
    assert!(!all.is_empty(), "there is no GPU: install a driver, or Mesa's lavapipe");
    all
}

pub fn gpus() -> impl Iterator<Item = Device> {
    adapters().into_iter().map(|(device, _)| device)
}

pub fn load(path: impl AsRef<Path>, device: Device) -> Model {
    let mut options = LoadOptions::default();
    (options.device, options.context, options.memory) = (device, Some(1024), Some(3 << 30));
    Model::load(path, &options).unwrap()
}

pub fn temporary() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A copy of a fixture folder, to damage or to add to.
pub fn copy_of(name: &str) -> TempDir {
    let copy = temporary();
    copy_into(&fixture(name), copy.path());
    copy
}

fn copy_into(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_into(&from, &to) } else { fs::copy(from, to).map(drop).unwrap() }
    }
}

pub fn edit_json(path: impl AsRef<Path>, change: impl FnOnce(&mut Value)) {
    let mut json = read_json(&path);
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// The command, with a home of its own, in the folder of the fixtures.
pub struct Siskin {
    pub home: TempDir,
    /// A hub on this machine. By default one that cannot be addressed.
    pub endpoint: String,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Siskin {
    pub fn new() -> Self {
        Self { home: temporary(), endpoint: "no-hub".into() }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        // An emulator runs the tests, but not the programs that they start.
        let runner = std::env::var("SISKIN_TEST_RUNNER").unwrap_or_default();
        let mut words = runner.split_whitespace().chain([env!("CARGO_BIN_EXE_siskin")]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(arguments).current_dir(fixture("")).env_remove("HF_TOKEN");
        command
            .env("SISKIN_HOME", self.home.path())
            .env_remove("HUGGING_FACE_HUB_TOKEN")
            .env("HF_TOKEN_PATH", self.home.path().join("no-token"))
            .env("HF_HUB_CACHE", self.home.path().join("huggingface"))
            .env("OLLAMA_MODELS", self.home.path().join("ollama"))
            .envs(["HOME", "USERPROFILE"].map(|name| (name, self.home.path())))
            // Drivers keep what they have compiled in the home folder.
            .envs(
                ["MESA_SHADER_CACHE_DIR", "CUDA_CACHE_PATH"]
                    .map(|name| (name, env!("CARGO_TARGET_TMPDIR"))),
            )
            .env("HF_ENDPOINT", &self.endpoint)
            .env("NO_PROXY", "*");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Outcome {
        let mut child = self.command(arguments).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { code: output.status.code(), stdout, stderr }
    }

    /// Returns what it printed on standard output.
    pub fn succeeds(&self, arguments: &[&str]) -> String {
        let outcome = self.run_with_input(arguments, b"");
        assert_eq!(outcome.code, Some(0), "{arguments:?}: {outcome:?}");
        outcome.stdout
    }

    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.succeeds(arguments)).unwrap()
    }

    /// Expects one error message that has all these words, and returns it.
    pub fn refuses(&self, arguments: &[&str], words: &[&str]) -> String {
        let outcome = self.run_with_input(arguments, b"");
        assert!(
            matches!(outcome.code, Some(1 | 2)) && outcome.stdout.is_empty(),
            "{arguments:?}: {outcome:?}"
        );
        assert_eq!(
            outcome.stderr.lines().filter(|line| line.starts_with("error: ")).count(),
            1,
            "{outcome:?}"
        );
        assert!(words.iter().all(|word| outcome.stderr.contains(word)), "{words:?}: {outcome:?}");
        outcome.stderr
    }
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
