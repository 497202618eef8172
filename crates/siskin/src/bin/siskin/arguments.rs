use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use crate::input;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use clap_complete::Shell;
use siskin::{Device, Draft, Io, LoadOptions, Quantize, Routing, Settings, Store};

/// Runs language models far larger than memory.
#[derive(Parser)]
#[command(
    name = "siskin",
    version,
    after_help = "Start with: siskin app\nOr, here:   siskin run granite \"Why is the sky blue?\""
)]
pub enum Command {
    /// Download models and chat with them in a browser
    App(App),
    /// Answer a prompt, or chat if there is none. Pulls the model if needed
    Run(Run),
    /// Serve every model by its name to OpenAI's, Anthropic's and Ollama's clients
    Serve(Serve),
    /// Show your running servers, and the models that they hold
    Ps {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Unload a model from your running servers, and end its requests
    Stop {
        /// [default: every model]
        model: Option<String>,
        /// End the servers themselves
        #[arg(long, conflicts_with = "model")]
        server: bool,
    },
    /// Answer a file of requests in OpenAI's batch format, or carry on with one
    Batch(Batch),
    /// Install a model, finish installing it, or repair it
    Pull(Pull),
    /// Show the installed models, other programs' models, the size of the prompt cache, and the catalog
    List,
    /// Check an installed model against its checksums
    Verify {
        /// An installed name, a hub id, or an installed model's folder
        model: String,
    },
    /// Remove an installed model with its cached prompts and settings, or an unfinished pull
    #[command(name = "rm")]
    Remove {
        /// An installed name or a hub id
        model: String,
    },
    /// Remove all cached prompts, on disk and in the servers that are running
    ClearCache,
    /// Show what --device can be
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check each GPU against the CPU, and print a report for a bug report
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show where each MiB of the budget goes
    Plan(Plan),
    /// Measure how well a model predicts a text
    Score(Score),
    /// Measure speed on random tokens
    Bench(Bench),
    /// Print a script that completes these commands in a shell
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct Load {
    /// An installed name, a catalog name, a hub id or a path
    pub model: String,
    #[command(flatten)]
    pub flags: LoadFlags,
}

impl Load {
    pub fn options(&self) -> siskin::Result<LoadOptions> {
        self.flags.options_for(&self.model)
    }
}

#[derive(Args)]
pub struct LoadFlags {
    /// The most memory for the whole process, such as 2GiB [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = Settings::parse_size, help_heading = "Loading")]
    memory: Option<u64>,
    /// The most memory on a graphics card, such as 6GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = Settings::parse_size, help_heading = "Loading")]
    gpu_memory: Option<u64>,
    /// The most tokens in a prompt and its answer [default: 4096, or more as fits]
    #[arg(long, value_name = "N", help_heading = "Loading")]
    context: Option<NonZero<usize>>,
    /// Where to compute: auto, cpu, gpu, or cuda, vulkan or metal with an optional :INDEX [default: auto]
    #[arg(long, help_heading = "Loading")]
    pub device: Option<Device>,
    /// Compute threads on the CPU [default: one for each core]
    #[arg(long, value_name = "N", help_heading = "Loading")]
    threads: Option<NonZero<usize>>,
    /// Read weights around the page cache, through it, or as measures faster
    #[arg(long, default_value = "auto", help_heading = "Loading")]
    #[arg(value_parser = one_of([("auto", Io::Auto), ("direct", Io::Direct), ("buffered", Io::Buffered)]))]
    io: Io,
    /// Draft tokens where that measures faster. It never changes an answer
    #[arg(long, default_value = "auto", help_heading = "Loading")]
    #[arg(value_parser = one_of([("auto", Draft::Auto), ("off", Draft::Off)]))]
    draft: Draft,
    /// With `cached`, experts in memory win near ties: faster in a small budget, but it changes answers
    #[arg(long, default_value = "exact", help_heading = "Loading")]
    #[arg(value_parser = one_of([("exact", Routing::Exact), ("cached", Routing::Cached)]))]
    routing: Routing,
    /// Load the vision encoder from the start [default: at the first image]
    #[arg(long, help_heading = "Loading")]
    pub vision: bool,
    /// The most tokens for an image: more show more detail, and take longer [default: a few hundred]
    #[arg(long, value_name = "N", help_heading = "Loading")]
    image_tokens: Option<NonZero<usize>>,
    /// A Jinja chat template for this model, in place of its own
    #[arg(long, value_name = "FILE", value_parser = text_of, requires = "model", help_heading = "Loading")]
    pub chat_template: Option<String>,
    /// Pass over config.toml, and what was applied in the app
    #[arg(long, help_heading = "Loading")]
    pub no_config: bool,
}

fn text_of(path: &str) -> Result<String, String> {
    input::text(path.as_ref()).map_err(|error| error.to_string())
}

impl LoadFlags {
    fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        (settings.memory, settings.gpu_memory) = (self.memory, self.gpu_memory);
        (settings.context, settings.device, settings.threads) =
            (self.context, self.device, self.threads);
        settings.image_tokens = self.image_tokens;
        settings
    }

    /// Whether any flag asks for a model otherwise than a server would have it.
    pub fn are_given(&self) -> bool {
        let Self {
            memory,
            gpu_memory,
            context,
            device,
            threads,
            io,
            draft,
            routing,
            vision,
            image_tokens,
            chat_template,
            no_config,
        } = self;
        memory.or(*gpu_memory).is_some()
            || context.or(*threads).or(*image_tokens).is_some()
            || device.is_some()
            || (*io, *draft, *routing) != Default::default()
            || chat_template.is_some()
            || *vision
            || *no_config
    }

    /// The flags, completed by what the app has applied to this model and by `config.toml`.
    pub fn settings_for(&self, model: &str) -> siskin::Result<Settings> {
        // A model that is given by its path needs no data folder.
        let Some(store) = Store::open().ok().filter(|_| !self.no_config) else {
            return Ok(self.settings());
        };
        let name = store.find(model)?.map_or(model.into(), |path| store.name_at(&path));
        store.settings(Some(&name), self.settings())
    }

    pub fn options_for(&self, model: &str) -> siskin::Result<LoadOptions> {
        let mut options = self.options();
        self.settings_for(model)?.apply(&mut options);
        // A default for every model must not shut out one with a shorter context.
        if let (None, Some(context)) = (self.context, &mut options.context) {
            let store = Store::open()?;
            let abilities = store.find(model)?.and_then(|path| store.abilities(&path).ok());
            *context = abilities.map_or(*context, |it| it.max_context.min(*context));
        }
        Ok(options)
    }

    /// Of the flags alone.
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        self.settings().apply(&mut options);
        options.io = self.io;
        options.draft = self.draft;
        options.routing = self.routing;
        options.vision = self.vision;
        options.store = Store::open().ok();
        options.chat_template = self.chat_template.clone();
        options
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Run {
    /// An installed name, a catalog name, a hub id or a path
    #[arg(required_unless_present = "continues")]
    pub model: Option<String>,
    /// The prompt. Piped input comes before it
    pub prompt: Option<String>,
    /// Go on with the latest chat, of the terminal or the app [default model: the one that it had]
    #[arg(long = "continue", short, conflicts_with_all = ["prompt", "raw", "messages"])]
    pub continues: bool,
    /// A text file to put before the first message; may be given more than once
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub attach: Vec<PathBuf>,
    /// A PNG, JPEG, WebP or GIF to show with the first message; may be given more than once
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub image: Vec<PathBuf>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "messages"])]
    pub raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// A conversation to continue: a JSON list of {"role", "content"}
    #[arg(long, value_name = "FILE")]
    pub messages: Option<PathBuf>,
    #[command(flatten)]
    pub thinking: Thinking,
    /// Answer with JSON that meets this schema, given as JSON or as a file
    #[arg(long, value_name = "SCHEMA")]
    pub json_schema: Option<String>,
    /// Print no statistics and no progress
    #[arg(long, short)]
    pub quiet: bool,
    #[command(flatten)]
    pub load: LoadFlags,
    #[command(flatten)]
    pub sampling: SamplingFlags,
}

#[derive(Args)]
pub struct Thinking {
    /// Have the model reason before it answers, if it can [default: as its template has it]
    #[arg(long, conflicts_with = "no_think")]
    think: bool,
    /// Have it answer at once
    #[arg(long)]
    no_think: bool,
}

impl Thinking {
    pub fn choice(&self) -> Option<bool> {
        (self.think || self.no_think).then_some(self.think)
    }
}

#[derive(Args)]
pub struct App {
    /// A model to load [default: the last one]
    pub model: Option<String>,
    /// Print the address, and open no browser
    #[arg(long)]
    pub no_browser: bool,
    #[command(flatten)]
    pub serving: Serving,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct Serve {
    /// A model that stays loaded, and answers the requests that name no other
    pub model: Option<String>,
    #[command(flatten)]
    pub serving: Serving,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct Serving {
    /// The address to listen on. Any but loopback needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port; 0 for any that is free [default: 8080]
    #[arg(long)]
    pub port: Option<u16>,
    /// What every request must bring
    #[arg(long, value_name = "KEY", env = "SISKIN_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// A further name by which the server may be called, or *; may be given more than once
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
    /// A web page's origin that may call the server, or *; may be given more than once
    #[arg(long, value_name = "ORIGIN")]
    pub allow_origin: Vec<String>,
    /// The most requests that run at once [default: 8]
    #[arg(long, value_name = "N")]
    pub parallel: Option<usize>,
    /// The most requests that wait; the next is answered 429
    #[arg(long, value_name = "N", default_value = "64")]
    pub queue: usize,
    /// How long a model that a request has loaded stays without another: such as 5s, 0 or forever [default: 15m]
    #[arg(long, value_name = "TIME", value_parser = Settings::parse_keep_alive, allow_hyphen_values = true)]
    pub keep_alive: Option<Duration>,
    /// Where to keep what has been computed of prompts
    #[arg(long, value_name = "WHERE", default_value = "disk")]
    pub prompt_cache: CachePlace,
    /// The most disk for that
    #[arg(long, value_name = "SIZE", value_parser = Settings::parse_size, default_value = "8GiB")]
    pub prompt_cache_size: u64,
    #[command(flatten)]
    pub thinking: Thinking,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CachePlace {
    Disk,
    Memory,
    Off,
}

#[derive(Args)]
pub struct Batch {
    #[command(flatten)]
    pub load: Load,
    /// The requests, one on each line
    pub input: PathBuf,
    /// The results. Those that are there already are kept
    pub output: PathBuf,
    /// The most requests that run at once [default: 8]
    #[arg(long, value_name = "N")]
    pub parallel: Option<usize>,
    #[command(flatten)]
    pub thinking: Thinking,
    /// Print no progress
    #[arg(long, short)]
    pub quiet: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (defaults come from the model)")]
pub struct SamplingFlags {
    /// End the answer after this many tokens
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// 0 always takes the most likely token
    #[arg(long, value_name = "T")]
    pub temperature: Option<f32>,
    /// Draw from this many tokens; 0 for all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Draw from the fewest tokens whose probabilities reach this
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// Drop tokens less likely than this share of the most likely one
    #[arg(long, value_name = "P")]
    pub min_p: Option<f32>,
    /// Above 1, makes tokens that are in the context less likely
    #[arg(long, value_name = "R")]
    pub repeat_penalty: Option<f32>,
    /// Make the draws repeatable. A negative one means none
    #[arg(long, value_name = "N")]
    pub seed: Option<i128>,
    /// End the answer before this text; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
}

#[derive(Args)]
pub struct Pull {
    /// A catalog name, a hub id such as owner/name or owner/name:Q4_K_M, or a path
    pub source: String,
    /// The name to install it under
    #[arg(long)]
    pub name: Option<String>,
    /// Bits for an unquantized source [default: 8 below 8B parameters, else 4; none for a small embedding model]
    #[arg(long, value_name = "Q")]
    #[arg(value_parser = one_of([("4", Quantize::Four), ("8", Quantize::Eight), ("none", Quantize::None)]))]
    pub quantize: Option<Quantize>,
    /// Add a drafter: Gemma's assistant or Qwen's MTP layer, from its usual source or from this one
    #[arg(long, value_name = "SOURCE", require_equals = true)]
    pub drafter: Option<Option<String>>,
    /// Add the vision encoder, for images: from the model's own source, or from this one
    #[arg(long, value_name = "SOURCE", require_equals = true)]
    pub vision: Option<Option<String>>,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub load: Load,
    /// Plan for `serve` or `batch`, with this many requests at once
    #[arg(long, value_name = "N")]
    pub parallel: Option<usize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Score {
    #[command(flatten)]
    pub load: Load,
    /// A text to score
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "tokens",
        conflicts_with = "tokens"
    )]
    pub text: Option<PathBuf>,
    /// A JSON array of token ids to score; prints JSON
    #[arg(long, value_name = "FILE")]
    pub tokens: Option<PathBuf>,
    /// Tokens in a step; 1 takes the decode path [default: as many as fit]
    #[arg(long, value_name = "N")]
    pub batch: Option<NonZero<usize>>,
    /// Print JSON, with every token's figures
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub load: Load,
    /// Tokens to prefill
    #[arg(long, value_name = "N", default_value = "1024")]
    pub prompt_tokens: NonZero<usize>,
    /// Tokens to decode
    #[arg(long, value_name = "N", default_value = "64")]
    pub gen_tokens: NonZero<usize>,
    /// Requests to run at once. The speeds are their total
    #[arg(long, value_name = "N", default_value = "1")]
    pub concurrency: NonZero<usize>,
    /// Simulate a drafter whose tokens are right this often, from 0 to 1
    #[arg(long, value_name = "P")]
    pub draft_acceptance: Option<f64>,
    /// Fill the caches first, and run other tokens untimed
    #[arg(long)]
    pub warm: bool,
    /// Run a ladder of budgets, from the least up to --memory or the whole model
    #[arg(long)]
    pub sweep: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn one_of<T, const N: usize>(choices: [(&'static str, T); N]) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.map(|choice| choice.0)).try_map(move |name| {
        choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("unknown")
    })
}
