//! The vetting of a real adapter, whose kernels are made to fail.

use std::sync::atomic::{AtomicUsize, Ordering};

use siskin_gpu::{
    Address, Buffer, DeviceError, Dispatch, Fence, HostPages, Kernel, Region, Submission,
};
use siskin_model::synthetic::{F32, Synthetic};
use siskin_model::{DeltaHeads, Format, Ggml, Heads};

use super::findings::FindingsFile;
use super::*;
use crate::Store;

/// At each level of its kernels, it leaves out the dispatches of one. Or its "batches" round differently.
#[derive(Clone)]
struct Faulty {
    inner: Portable,
    broken: &'static [&'static str],
    kind: Kind,
    submissions: Arc<AtomicUsize>,
}

struct FaultyDevice(Arc<dyn siskin_gpu::Device>, Properties, Faulty);

impl Faulty {
    fn new(broken: &'static [&'static str]) -> Self {
        let inner = Portable::all().into_iter().next().expect("there is an adapter");
        Self { inner, broken, kind: Kind::Discrete, submissions: Arc::default() }
    }
}

impl Adapter for Faulty {
    fn name(&self) -> String {
        self.inner.name()
    }
    fn kind(&self) -> Kind {
        self.kind
    }
    fn memory_bytes(&self) -> Option<u64> {
        None
    }
    fn fallback(&self) -> Option<Box<dyn Adapter>> {
        let broken = &self.broken[1..];
        (!broken.is_empty()).then(|| Box::new(Self { broken, ..self.clone() }) as _)
    }
    fn open(&self) -> Result<Arc<dyn siskin_gpu::Device>, DeviceError> {
        let device = self.inner.open()?;
        let kernels = format!("level {}", self.broken.len());
        let properties = Properties { kernels, ..device.properties().clone() };
        Ok(Arc::new(FaultyDevice(device, properties, self.clone())))
    }
}

impl FaultyDevice {
    fn working(&self, submission: &Submission) -> Vec<Dispatch> {
        self.2.submissions.fetch_add(1, Ordering::Relaxed);
        let all = submission.dispatches.iter().cloned().map(|mut dispatch| {
            if let Kernel::Gemv(_, params) = &mut dispatch.kernel
                && self.2.broken[0] == "batches"
            {
                params.operand.epsilon += 1e-5 * params.fewest_inputs as f32;
            }
            dispatch
        });
        all.filter(|dispatch| dispatch.kernel.name() != self.2.broken[0]).collect()
    }
}

impl siskin_gpu::Device for FaultyDevice {
    fn properties(&self) -> &Properties {
        &self.1
    }
    fn allocate(&self, bytes: usize) -> Option<Buffer> {
        self.0.allocate(bytes)
    }
    fn share(&self, memory: &Arc<HostPages>) -> Option<Buffer> {
        self.0.share(memory)
    }
    fn write(&self, target: Address, bytes: &[u8]) {
        self.0.write(target, bytes);
    }
    fn clear(&self, regions: &[Region]) {
        self.0.clear(regions);
    }
    fn finish_writes(&self) {
        self.0.finish_writes();
    }
    fn copy(&self, source: Address, target: Address, bytes: usize, after: Fence) -> Fence {
        self.0.copy(source, target, bytes, after)
    }
    fn submit(&self, submission: &Submission) -> Fence {
        self.0.submit(&Submission { dispatches: &self.working(submission), ..*submission })
    }
    fn submit_and_read(&self, submission: &Submission, reads: &mut [(Address, &mut [u8])]) {
        let dispatches = &self.working(submission);
        self.0.submit_and_read(&Submission { dispatches, ..*submission }, reads);
    }
    fn wait(&self, fence: Fence) {
        self.0.wait(fence);
    }
    fn failure(&self) -> Option<String> {
        self.0.failure()
    }
}

const Q4: Block = Block::Matmul(Format::Ggml(Ggml::Q4_0));

fn in_new_store() -> (tempfile::TempDir, LoadOptions) {
    let home = tempfile::tempdir().unwrap();
    let options = LoadOptions { store: Some(Store::at(home.path())), ..LoadOptions::default() };
    (home, options)
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn each_kernel_that_does_nothing_is_noticed() {
    let attention = Block::Attention(Heads { query_heads: 4, kv_heads: 2, size: 32, gated: false });
    let delta = Block::Delta(DeltaHeads {
        key_heads: 1,
        key_size: 32,
        value_heads: 2,
        value_size: 32,
        taps: 4,
        alternating: false,
    });
    let cases: [(Block, &'static [&str]); 4] = [
        (Q4, &["embed", "gemv", "gemm", "materialize", "add_residual", "softcap"]),
        (attention, &["rope", "attention", "combine"]),
        (delta, &["conv", "delta_rule", "gated_norm"]),
        (Block::Experts, &["weighted_sum"]),
    ];
    for (block, kernels) in cases {
        assert!(block.agrees_on(&Faulty::new(&["none"]).open().unwrap()).unwrap(), "{block}");
        for broken in kernels.chunks(1) {
            assert!(!block.agrees_on(&Faulty::new(broken).open().unwrap()).unwrap(), "{broken:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn batches_that_round_differently_are_noticed_and_are_the_first_to_go() {
    let adapter = Faulty::new(&["batches"]);
    assert!(!Q4.agrees_on(&adapter.open().unwrap()).unwrap());
    let kernels = |adapter: &dyn Adapter| adapter.open().unwrap().properties().kernels.clone();
    let plainer = adapter.inner.fallback().unwrap();
    assert_eq!(kernels(&*plainer), kernels(&adapter.inner) + ", a token at a time");
    assert!(Q4.agrees_on(&plainer.open().unwrap()).unwrap());
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn wrong_kernels_give_way_to_plainer_ones_and_that_is_remembered() {
    let ((_home, options), adapter) = (in_new_store(), Faulty::new(&["gemm", "none"]));
    let vet =
        |checks| Vetting { blocks: vec![Q4], checks, options: &options }.run(&adapter).unwrap();
    assert_eq!(vet(Checks::None).device.properties().kernels, "level 2");

    for (checks, runs) in [
        (Checks::Missing, true),
        (Checks::Missing, false),
        (Checks::None, false),
        (Checks::Missing, false),
    ] {
        let vetted = vet(checks);
        assert_eq!(vetted.device.properties().kernels, "level 1");
        assert_eq!(
            vetted.passed_over,
            ["with level 2, its matmul of Ggml(Q4_0) gives wrong results."]
        );
        assert_eq!(adapter.submissions.swap(0, Ordering::Relaxed) > 0, runs);
    }
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_report_keeps_and_shows_a_fault_that_only_some_model_has() {
    let (_home, options) = in_new_store();
    let adapter = Faulty { kind: Kind::Software, ..Faulty::new(&["weighted_sum", "none"]) };
    let vet = |block, checks| {
        Vetting { blocks: vec![block], checks, options: &options }.run(&adapter).unwrap()
    };
    assert_eq!(vet(Block::Experts, Checks::None).pending_check_bytes, Some(0));
    let faults = vet(Block::Experts, Checks::Missing).passed_over;
    assert_eq!(faults.len(), 1);
    assert_eq!(vet(Q4, Checks::All).passed_over, faults);
    let recalled = vet(Block::Experts, Checks::None);
    assert_eq!((recalled.passed_over, recalled.pending_check_bytes), (faults, None));
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_fault_in_a_kernel_that_only_the_tower_runs_is_noticed() {
    let ((_home, options), adapter) = (in_new_store(), Faulty::new(&["map_lanes", "none"]));
    let (model, mut tower) = (Synthetic::new(40, F32), Synthetic::new(40, F32));
    tower.layer().mixer = tower.streams(2);
    let spec = Arc::new(model.spec);
    let faults =
        |tower| open(&adapter, &spec, tower, &options, Checks::Missing).unwrap().passed_over;
    assert_eq!([faults(None).len(), faults(Some(&tower.spec)).len()], [0, 1]);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_gpu_whose_plain_kernels_are_wrong_too_is_refused() {
    let (_home, options) = in_new_store();
    let vetting = Vetting { blocks: vec![Q4], checks: Checks::Missing, options: &options };
    let error = vetting.run(&Faulty::new(&["gemm", "gemv"])).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.command_message().contains("wrong results. `siskin doctor`"), "{error}");
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn auto_takes_an_integrated_gpu_only_if_it_measured_faster_than_the_cpu() {
    let (home, mut options) = in_new_store();
    let adapter = Faulty { kind: Kind::Integrated, ..Faulty::new(&["none"]) };
    let spec = Arc::new(Synthetic::new(64, Format::Ggml(Ggml::Q4_0)).spec);
    let _either_way = open(&adapter, &spec, None, &options, Checks::Missing);
    let (file, identity) =
        (FindingsFile(Some(home.path().into())), arithmetic(adapter.open().unwrap().properties()));
    let mut findings = file.read(&identity);
    assert!(findings.speedups.len() == 1 && findings.speedups.values().all(|&it| it > 0.0));

    for (speedup, device, is_taken) in
        [(1.3, Device::Auto, true), (0.7, Device::Auto, false), (0.7, Device::Gpu, true)]
    {
        findings.speedups.values_mut().for_each(|it| *it = speedup);
        file.write(&identity, findings.clone());
        options.device = device;
        assert_eq!(open(&adapter, &spec, None, &options, Checks::Missing).is_ok(), is_taken);
    }
}

#[test]
fn windows_and_wsl_pin_less_than_their_limits() {
    assert_eq!(pinnable(true, "26100", 16 << 30), 6 << 30);
    assert_eq!(pinnable(false, "5.15.167.4-microsoft-standard-WSL2", 16 << 30), 768 << 20);
    assert_eq!(pinnable(false, "6.1.0-18-amd64", 16 << 30), u64::MAX);
}
