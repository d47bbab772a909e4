//! The probe's side of the smoke test: copies data and runs a kernel on the GPUs.

use std::ffi::CStr;
use std::thread;

use super::cuda::{self, Cuda, Gpu, Workspace};
use super::protocol::{GpuTest, TestEvent, TestFailure, TestStep};

/// 4 MiB.
const WORDS: usize = 1 << 20;
const KERNEL: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("scramble.ptx"), "\0").as_bytes())
{
    Ok(kernel) => kernel,
    Err(_) => panic!("scramble.ptx holds a NUL"),
};

/// Tests all GPUs in parallel. Then tests the pairs of GPUs that passed, one pair at a time.
pub(super) fn run(cuda: &Cuda, gpus: &[Gpu], report: &(dyn Fn(TestEvent) + Sync)) {
    let runner = TestRunner { cuda, report };
    let passed: Vec<_> = thread::scope(|scope| {
        let start = |(index, &gpu)| {
            let compute =
                move || runner.run_test(GpuTest::Compute { gpu: index }, || runner.compute(gpu, index));
            scope.spawn(move || Some((index, gpu, compute()?)))
        };
        let threads: Vec<_> = gpus.iter().enumerate().map(start).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()?).collect()
    });
    for (from, sender, source) in &passed {
        for (to, receiver, target) in &passed {
            if from != to && sender.can_access(*receiver).unwrap_or(false) {
                // Each test has its own pattern, so data left by an earlier test cannot make this test pass.
                let seed = (from + 1) * gpus.len() + to;
                runner.run_test(GpuTest::PeerCopy { from: *from, to: *to }, || {
                    runner.peer_copy(source, target, seed)
                });
            }
        }
    }
    drop(passed);
    report(TestEvent::Finished);
}

#[derive(Clone, Copy)]
struct TestRunner<'a> {
    cuda: &'a Cuda,
    report: &'a (dyn Fn(TestEvent) + Sync),
}

impl TestRunner<'_> {
    fn run_test<T>(self, test: GpuTest, work: impl FnOnce() -> Result<T, TestFailure>) -> Option<T> {
        (self.report)(TestEvent::Started(test));
        let outcome = work();
        (self.report)(TestEvent::Completed(test, outcome.as_ref().err().cloned()));
        outcome.ok()
    }

    fn compute(self, gpu: Gpu, seed: usize) -> Result<Workspace, TestFailure> {
        let workspace = Workspace::new(gpu, WORDS).map_err(self.driver_error(TestStep::Context))?;
        let sent = pattern(seed);
        self.verify(TestStep::Copy, workspace.write(&sent), &workspace, &sent)?;
        let scrambled: Vec<_> = sent
            .iter()
            .zip(0..)
            .map(|(word, index)| word.wrapping_mul(1_664_525).wrapping_add(index))
            .collect();
        // SAFETY: `scramble` takes only the buffer, and each thread accesses only its own word.
        self.verify(TestStep::Kernel, unsafe { workspace.run(KERNEL, c"scramble") }, &workspace, &scrambled)?;
        Ok(workspace)
    }

    fn peer_copy(self, source: &Workspace, target: &Workspace, seed: usize) -> Result<(), TestFailure> {
        let sent = pattern(seed);
        self.verify(
            TestStep::PeerCopy,
            source.write(&sent).and_then(|()| source.send_to(target)),
            target,
            &sent,
        )
    }

    /// Checks that a step succeeded (`done`) and left `expected` in the workspace.
    fn verify(
        self,
        step: TestStep,
        done: Result<(), cuda::Error>,
        workspace: &Workspace,
        expected: &[u32],
    ) -> Result<(), TestFailure> {
        let found = done.and_then(|()| workspace.read()).map_err(self.driver_error(step))?;
        if found == expected {
            return Ok(());
        }
        let wrong = found.iter().zip(expected).filter(|(found, expected)| found != expected).count();
        Err(TestFailure::WrongData { step, wrong, of: expected.len() })
    }

    fn driver_error(self, step: TestStep) -> impl Fn(cuda::Error) -> TestFailure {
        move |error| TestFailure::DriverError { step, error: self.cuda.describe(error) }
    }
}

/// Words that use all 32 bits, and differ at every position from the words of another seed.
fn pattern(seed: usize) -> Vec<u32> {
    (seed as u32..).take(WORDS).map(|count| count.wrapping_mul(0x9e37_79b9)).collect()
}
