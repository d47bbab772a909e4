//! Runs random programs that cannot deadlock, and analyses them after every step.

use proptest::prelude::*;

use super::*;

const RANKS: u32 = 4;
const GROUPS: [&[u32]; 5] = [&[0, 1, 2, 3], &[0, 1], &[2, 3], &[0, 2], &[1, 2, 3]];
const OPERATIONS: [&str; 5] = ["all_reduce", "barrier", "broadcast", "all_to_all", "send"];

/// One operation of the whole job. The ranks wait for the operations in the same order.
#[derive(Clone, Debug)]
struct PlannedOperation {
    group: usize,
    operation: &'static str,
    sender: usize,
    /// For each rank, by how many instructions it makes the call early. An early call is asynchronous.
    lead: [usize; RANKS as usize],
    synchronises: bool,
}

impl PlannedOperation {
    fn ranks(&self) -> Vec<u32> {
        let members = GROUPS[self.group];
        let pair = [self.sender, self.sender + 1].map(|index| members[index % members.len()]);
        if self.operation == "send" { pair.to_vec() } else { members.to_vec() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Instruction {
    Call { index: usize, is_async: bool },
    Wait { index: usize, place: &'static str },
}

struct SimulatedRank {
    program: Vec<Instruction>,
    next: usize,
    /// The operation's index, whether it is asynchronous, and the time of the call.
    called: Vec<(usize, bool, u64)>,
}

struct ProgramRun {
    plan: Vec<PlannedOperation>,
    ranks: Vec<SimulatedRank>,
    completed: Vec<bool>,
    milliseconds: u64,
}

impl ProgramRun {
    fn new(plan: Vec<PlannedOperation>, is_nccl: bool) -> Self {
        let rank = |rank: u32| {
            let mut program = Vec::new();
            for (index, planned) in
                plan.iter().enumerate().filter(|(_, planned)| planned.ranks().contains(&rank))
            {
                let lead = planned.lead[rank as usize];
                // A call stays after the earlier calls of its group, and after a wait for the whole GPU.
                let can_pass = |instruction: &&Instruction| match **instruction {
                    Instruction::Call { index, .. } => plan[index].group != planned.group,
                    Instruction::Wait { place, .. } => place != "synchronize",
                };
                let passed = program.iter().rev().take(lead).take_while(can_pass).count();
                program.insert(program.len() - passed, Instruction::Call { index, is_async: lead > 0 });
                let place = match (is_nccl, lead > 0, planned.synchronises) {
                    (true, _, true) => "synchronize",
                    (true, true, _) => "item",
                    (true, false, false) => continue,
                    (false, true, _) => "asleep",
                    (false, false, _) => operation_on(planned, rank),
                };
                program.push(Instruction::Wait { index, place });
            }
            SimulatedRank { program, next: 0, called: Vec::new() }
        };
        let ranks = (0..RANKS).map(rank).collect();
        Self { completed: vec![false; plan.len()], plan, ranks, milliseconds: 0 }
    }

    /// The place where the rank is blocked.
    fn blocked_at(&self, rank: &SimulatedRank) -> Option<&'static str> {
        let is_idle = rank.called.iter().all(|&(index, ..)| self.completed[index]);
        match rank.program.get(rank.next) {
            None | Some(Instruction::Wait { place: "synchronize", .. }) => {
                (!is_idle).then_some("synchronize")
            }
            Some(&Instruction::Wait { index, place }) => (!self.completed[index]).then_some(place),
            Some(Instruction::Call { .. }) => None,
        }
    }

    fn advance(&mut self, rank: usize) {
        self.milliseconds += 1;
        if self.blocked_at(&self.ranks[rank]).is_none() {
            let rank = &mut self.ranks[rank];
            if let Some(&Instruction::Call { index, is_async }) = rank.program.get(rank.next) {
                rank.called.push((index, is_async, self.milliseconds));
            }
            rank.next += 1;
        }
        // A call starts when the rank's earlier synchronous calls have completed.
        for index in 0..self.plan.len() {
            let has_started = |&rank: &u32| {
                let mut called = self.ranks[rank as usize].called.iter();
                let first = called.find(|call| call.0 == index || !call.1 && !self.completed[call.0]);
                first.is_some_and(|call| call.0 == index)
            };
            self.completed[index] |= self.plan[index].ranks().iter().all(has_started);
        }
    }

    fn snapshot(&self, number: u32, idle_place: &str) -> RankSnapshot {
        let rank = &self.ranks[number as usize];
        if rank.next > rank.program.len() {
            return rank_at(number, "exited");
        }
        let mut snapshot = rank_at(number, self.blocked_at(rank).unwrap_or(idle_place));
        let mut sequences = [[0; 2]; GROUPS.len()];
        for (position, &(index, is_async, time)) in rank.called.iter().enumerate() {
            let planned = &self.plan[index];
            let is_message = planned.operation == "send";
            let sequence = &mut sequences[planned.group][usize::from(is_message)];
            *sequence += 1;
            let partner = planned.ranks().into_iter().find(|&other| is_message && other != number);
            let words = [
                Some(format!("{}#{sequence}", operation_on(planned, number))),
                partner.map(|partner| format!("with={partner}")),
                (planned.operation == "all_to_all").then(|| format!("in={number}")),
                is_async.then(|| "async".to_owned()),
                self.completed[index].then(|| "done".to_owned()),
            ];
            let text = words.into_iter().flatten().collect::<Vec<_>>().join(" ");
            let call = Call { age: Duration::from_millis(self.milliseconds - time), ..call(&text, 0) };
            // The recorder wraps round, and loses the oldest calls.
            if position + 6 >= rank.called.len() {
                record(&mut snapshot, &planned.group.to_string(), GROUPS[planned.group], call);
            }
        }
        snapshot
    }
}

fn operation_on(planned: &PlannedOperation, rank: u32) -> &'static str {
    if planned.operation == "send" && planned.ranks()[0] != rank { "recv" } else { planned.operation }
}

fn planned_operation() -> impl Strategy<Value = PlannedOperation> {
    let lead = prop::array::uniform4(prop_oneof![3 => Just(0), 1 => 1..6usize]);
    (0..GROUPS.len(), prop::sample::select(&OPERATIONS[..]), 0..4usize, lead, any::<bool>()).prop_map(
        |(group, operation, sender, lead, synchronises)| PlannedOperation {
            group,
            operation,
            sender,
            lead,
            synchronises,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        failure_persistence: None,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_healthy_job_is_never_permanent(
        plan in prop::collection::vec(planned_operation(), 1..14),
        is_nccl: bool,
        schedule in prop::collection::vec((0..RANKS as usize, prop::sample::select(&["busy", "asleep", "item"][..])), 80),
    ) {
        let mut job = ProgramRun::new(plan, is_nccl);
        for (rank, idle_place) in schedule {
            job.advance(rank);
            for pause in [0, 60_000] {
                job.milliseconds += pause;
                let ranks: Vec<_> = (0..RANKS).map(|rank| job.snapshot(rank, idle_place)).collect();
                for analysis in [analyse(&ranks, &source), analyse_without_source(&without_frames(ranks.clone()))] {
                    prop_assert!(!analysis.as_ref().is_some_and(Analysis::is_permanent), "{analysis:?}");
                }
            }
        }
        // The program was healthy: it runs to its end.
        (0..1000).for_each(|turn| job.advance(turn % RANKS as usize));
        prop_assert!(job.completed.iter().all(|&is_completed| is_completed));
    }
}
