//! Clearing the prompt cache under a scheduler, and expiry.

use std::path::Path;
use std::time::{Duration, SystemTime};

use siskin_gpu::Gpu;
use siskin_runtime::{CacheFolder, CacheGuard, Epoch, LIFETIME};

use super::{KINDS, ROOMY, Rig, Setup, TIGHT, message, opened};
use crate::support::{adapters, fixture, temporary};

impl Rig {
    fn watching(self, epoch: &Path) -> Self {
        let watch = CacheGuard { epoch: Epoch::read(epoch), ..CacheGuard::default() };
        Self { scheduler: self.scheduler.with_guard(watch), ..self }
    }

    fn holds_nothing(&self) -> bool {
        let (runner, stored) = (self.scheduler.runner(), self.scheduler.stats().cache);
        (0..runner.plan().sequences).all(|index| runner.sequence(index).written == 0)
            && stored.memory_bytes + stored.disk_bytes == 0
    }
}

#[test]
fn requests_from_before_the_cache_was_cleared_end_rightly_and_leave_nothing() {
    let setups = [ROOMY, TIGHT, Setup { slots: 1, ..ROOMY }];
    for (family, setup) in KINDS.into_iter().flat_map(|it| setups.map(|setup| (it, setup))) {
        let folder = temporary();
        let epoch = folder.path().join("epoch");
        let mut rig = Rig::new(family, setup, Some(folder.path())).watching(&epoch);
        let prompts = [0, 1, 2, 3].map(|seed| message(seed, 400));
        rig.ask(&prompts[0], &[5]);
        rig.scheduler.persist().unwrap();
        assert!(CacheFolder(folder.path()).bytes() > 0);

        // One has hung up in the middle of a step, and the others run or wait.
        let probes = Vec::from_iter(prompts[1..].iter().map(|it| rig.submit(it, &message(9, 20))));
        rig.tick();
        probes[0].seen.borrow_mut().hung_up = true;
        Epoch::advance(&epoch).unwrap();
        assert!(rig.scheduler.refresh(SystemTime::now()).unwrap());
        rig.drain();
        assert_eq!(rig.error(&prompts[3], &probes[2]), 0.0);
        rig.scheduler.persist().unwrap();
        assert!(rig.holds_nothing() && CacheFolder(folder.path()).bytes() == 0, "{family}");

        assert!(!rig.scheduler.is_erasing());
        let [cold, warm] = [(); 2].map(|()| rig.ask(&opened(&prompts[0]), &[5]).tokens);
        assert!(cold == 0 && warm >= 400, "{family}: {cold}, {warm}");
    }
}

#[test]
fn a_scheduler_that_has_yet_to_notice_writes_nothing() {
    let folder = temporary();
    let epoch = folder.path().join("epoch");
    let mut rig = Rig::new("granite", ROOMY, Some(folder.path())).watching(&epoch);
    rig.ask(&message(0, 400), &[5]);
    Epoch::advance(&epoch).unwrap();
    rig.scheduler.persist().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
#[ignore = "needs a GPU, or lavapipe"]
fn a_gpus_keys_and_values_are_overwritten() {
    for (_, adapter) in adapters() {
        for family in ["gemma4", "qwen35moe"] {
            let (folder, setup) = (temporary(), Setup { slots: 1, ..ROOMY });
            let epoch = folder.path().join("epoch");
            let open = |spec| Gpu::new(spec, adapter.open().unwrap(), false).unwrap();
            let mut rig = Rig::on(&fixture(family).join("hf"), setup, None, open).watching(&epoch);
            let are_zero = |rig: &mut Rig| {
                let (runner, mut found) = (rig.scheduler.runner_mut(), Vec::new());
                for group in runner.layer_groups().to_vec() {
                    let end = group.capacity.min(60);
                    for (cache, layout) in group.caches {
                        let mut bytes = vec![1; layout.bytes(0..end)];
                        runner.snapshot(0, cache, 0..end, &mut bytes).unwrap();
                        found.push(bytes.iter().all(|&byte| byte == 0));
                    }
                }
                found
            };
            rig.ask(&message(0, 60), &[5]);
            assert!(!are_zero(&mut rig).contains(&true));
            Epoch::advance(&epoch).unwrap();
            rig.scheduler.refresh(SystemTime::now()).unwrap();
            // It takes the same pages again.
            rig.scheduler.runner_mut().restore_prefix(0, &[5; 60]).unwrap();
            assert!(!are_zero(&mut rig).contains(&false));
            rig.scheduler.runner_mut().clear(0).unwrap();
            assert_eq!(rig.ask(&message(0, 60), &[5]).tokens, 0);
        }
    }
}

#[test]
fn prompts_expire_in_memory_and_on_disk() {
    let folder = temporary();
    let mut rig = Rig::new("granite", Setup { slots: 1, ..ROOMY }, Some(folder.path()));
    rig.ask(&message(0, 200), &[5]);
    rig.scheduler.persist().unwrap();
    (1..3).for_each(|seed| assert_eq!(rig.ask(&message(seed, 200), &[5]).tokens, 0));
    let (end, hour) = (SystemTime::now() + LIFETIME, Duration::from_secs(3600));

    rig.scheduler.refresh(end - hour).unwrap();
    let stored = rig.scheduler.stats().cache;
    assert!(stored.memory_bytes > 0 && stored.disk_bytes > 0);
    assert!(rig.scheduler.runner().sequence(0).written > 0);
    rig.scheduler.refresh(end + hour).unwrap();
    assert!(rig.holds_nothing() && CacheFolder(folder.path()).bytes() == 0);
}

#[test]
fn a_private_request_leaves_nothing_in_memory_or_on_disk() {
    for family in KINDS {
        let (folder, prompt) = (temporary(), opened(&message(0, 300)));
        let mut rig = Rig::new(family, ROOMY, Some(folder.path()));
        let probe = rig.submit(&prompt, &message(1, 280));
        probe.seen.borrow_mut().is_private = true;
        rig.drain();
        rig.scheduler.persist().unwrap();
        assert!(rig.holds_nothing() && rig.error(&prompt, &probe) == 0.0, "{family}");
    }
}
