//! The text of `status`: one job in full, or a list of several.

use std::collections::BTreeSet;

use anstyle::{AnsiColor, Style};

use super::screen::{Screen, cut, length};
use super::table;
use super::view::JobView;
use crate::model::history::{AttemptRecord, Timestamp};
use crate::model::status::{
    FoundJobs, JobIdentity, JobStatus, ShownState, SilenceReason, SilentLauncher, StatusQuery,
};
use crate::monitor::job_state::JobProgress;
use crate::report::hang::HangOccasion;
use crate::report::layout::{BOLD, CYAN, HANG_LABEL, RED, Section, YELLOW, quote, rows};
use crate::report::{findings, history, layout, stacks, without_colour};
use crate::text::{count, join, listed, printable};

/// More ranks than this are grouped.
const MAX_ROWS: usize = 32;
/// `--watch` keeps this many rows of the table, however long the other text is.
const MIN_ROWS: usize = 4;
const MAX_EVENTS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct TextOptions {
    pub query: StatusQuery,
    /// Absent if the output is not a terminal.
    pub screen: Option<Screen>,
    /// The text must fit the screen's height.
    pub fits_height: bool,
    pub now: Timestamp,
}

pub fn text(found: &FoundJobs, options: TextOptions) -> String {
    let jobs = match &found.jobs[..] {
        [] => String::new(),
        [job] => one_job(&JobView::new(job, options.query.sample), options),
        jobs => list(&Vec::from_iter(jobs.iter().map(|job| JobView::new(job, None))), options),
    };
    jobs + &join(found.silent.iter().map(|launcher| format!("{YELLOW}{}{YELLOW:#}\n", silence(launcher))), "")
}

/// The error if no job answered. `name` is the JOB that the user gave.
pub fn nothing_found(found: &Result<FoundJobs, String>, name: Option<&str>) -> String {
    let silent = found.iter().flat_map(|found| &found.silent);
    let (named, others): (Vec<_>, Vec<_>) =
        silent.partition(|launcher| name.is_none_or(|name| name == launcher.pid.to_string()));
    let (message, hint) = match name {
        _ if !named.is_empty() => {
            return join(named.into_iter().map(|one| findings::error(&silence(one))), "");
        }
        None => (
            "found no running job of yours on this machine".to_owned(),
            "run this on one of the job's nodes, as the job's user; under SLURM, run `gpulaunch status JOBID`",
        ),
        Some(name) => (
            format!("found no running job of yours with the pid, run id or SLURM job id `{name}`"),
            "`gpulaunch status` lists your jobs on this machine",
        ),
    };
    let notes = others.into_iter().map(silence).chain(found.as_ref().err().map(|problem| printable(problem)));
    let notes = join(notes.map(|note| format!("  note: {note}\n")), "");
    format!("{}{notes}  hint: {hint}\n", findings::error(&message))
}

fn silence(SilentLauncher { host, pid, reason }: &SilentLauncher) -> String {
    let reason = match reason {
        SilenceReason::Stopped => "is stopped by a signal or a debugger, so it cannot answer",
        SilenceReason::NoAnswer => "does not answer",
        SilenceReason::OtherVersion => "is another version of gpulaunch; ask it with that version",
    };
    format!("the launcher with pid {pid} on {} {reason}", printable(host))
}

fn one_job(view: &JobView<'_>, options: TextOptions) -> String {
    let width = options.screen.map(|screen| screen.columns);
    let above = heading(view, options.now, width);
    let sections = [
        view.analysis().map(|_| view.snapshot.analysis_text(HangOccasion::Continues)),
        view.sample_report().map(|report| report.text()),
        options.query.stacks.then(|| stacks::groups(&view.snapshot.stacks)),
    ];
    let below = sections.into_iter().flatten().filter(|section| !section.is_empty());
    let below = join(below.map(|section| format!("\n{section}")), "");

    let table = |max_rows| format!("\n{}", table::text(view, max_rows, width)).trim_end().to_owned() + "\n";
    let max_rows = options.screen.filter(|_| options.fits_height).map_or(MAX_ROWS, |screen| {
        let free = screen.rows.saturating_sub(screen.rows_for(&above) + screen.rows_for(&below) + 1);
        (MIN_ROWS..free).rev().find(|rows| screen.rows_for(&table(*rows)) <= free).unwrap_or(MIN_ROWS)
    });
    if view.snapshot.ranks.is_empty() { above } else { above + &table(max_rows) + &below }
}

fn heading(view: &JobView<'_>, now: Timestamp, width: Option<usize>) -> String {
    let JobStatus { identity, attempts, spares, .. } = view.status;
    let (style, state) = (state_style(view.status.state), view.status.state.name());
    let slurm =
        identity.slurm_job.as_ref().map(|id| format!(", SLURM job {}", quote(id))).unwrap_or_default();
    let (id, host) =
        (shown_id(identity).map(|id| format!(" {id}")).unwrap_or_default(), quote(&identity.host));
    let first =
        format!("{BOLD}job{id}{BOLD:#} (pid {} on {host}{slurm}): {style}{state}{style:#}\n", identity.pid);

    let room = width.map_or(usize::MAX, |width| width.saturating_sub(HANG_LABEL + 2));
    let started =
        format!("{} (up {})", identity.started_at, history::duration(now.since(identity.started_at)));
    let sections: [Section<'_>; 7] = [
        ("command", BOLD, vec![cut(&quote(&identity.command), room)]),
        ("started", BOLD, vec![started]),
        ("attempt", BOLD, Vec::from_iter(latest_attempt(attempts))),
        ("earlier", BOLD, earlier_events(attempts)),
        ("spares", BOLD, Vec::from_iter((!spares.is_empty()).then(|| quote(&listed(spares))))),
        ("GPUs", YELLOW, gpu_events(view)),
        ("note", CYAN, notes(view)),
    ];
    first + &join(rows(&sections, HANG_LABEL), "")
}

/// "none" is torchrun's run id for a job that was given no id.
fn shown_id(identity: &JobIdentity) -> Option<String> {
    identity.run_id.as_deref().filter(|id| *id != "none").map(quote)
}

fn state_style(state: ShownState) -> Style {
    match state {
        ShownState::Running => AnsiColor::Green.on_default().bold(),
        ShownState::Hung => RED,
        _ => YELLOW,
    }
}

/// "2, with 16 ranks on 2 hosts, since 2026-03-14 09:26:53 +0100"
fn latest_attempt(attempts: &[AttemptRecord]) -> Option<String> {
    let AttemptRecord { number, world_size, hosts, started_at, ended_at, .. } = attempts.last()?;
    let size =
        format!("{} on {}", count(world_size, "rank"), count(BTreeSet::from_iter(hosts).len(), "host"));
    let time = match ended_at {
        Some(time) => format!(", ended at {time}"),
        None if *number > 0 => format!(", since {started_at}"),
        None => String::new(),
    };
    Some(format!("{number}, with {size}{time}"))
}

/// The latest attempts that have ended, and the latest nodes that were removed.
fn earlier_events(attempts: &[AttemptRecord]) -> Vec<String> {
    let events = attempts.iter().flat_map(|attempt| {
        let removed = attempt.removed_nodes.iter().map(ToString::to_string);
        let ending =
            |time| format!("attempt {} ended at {time}: {}", attempt.number, history::ending(attempt));
        removed.chain(attempt.ended_at.map(ending))
    });
    let mut lines: Vec<_> = events.map(|event| quote(&event)).collect();
    if lines.len() > MAX_EVENTS {
        let left_out = lines.len() - MAX_EVENTS + 1;
        lines.splice(..left_out, [format!("({}: see `--format json`)", count(left_out, "earlier event"))]);
    }
    lines
}

fn gpu_events(view: &JobView<'_>) -> Vec<String> {
    let events = view.gpu_events();
    let more = events.len().checked_sub(MAX_EVENTS).filter(|more| *more > 0);
    let lines = events.iter().take(MAX_EVENTS).map(|event| quote(&event.to_string()));
    lines.chain(more.map(|more| format!("and {}", count(more, "more warning")))).collect()
}

fn notes(view: &JobView<'_>) -> Vec<String> {
    let JobStatus { state, attempts, nodes, is_coordinator_unreachable, .. } = view.status;
    let hosts = attempts.last().filter(|attempt| attempt.ended_at.is_none()).map(|attempt| &attempt.hosts);
    let is_silent = |host: &&String| nodes.iter().all(|node| node.host != **host);
    let silent: BTreeSet<_> = hosts.into_iter().flatten().filter(is_silent).collect();
    let unanswered = match is_coordinator_unreachable {
        true if *state == ShownState::Starting => None,
        true => Some("The coordinator does not answer, so only this launcher's ranks are known.".to_owned()),
        false => (!silent.is_empty()).then(|| quote(&format!("No answer came from {}.", listed(silent)))),
    };
    let without_progress = match view.progress {
        _ if view.analysis().is_some() => None,
        JobProgress::Normal => None,
        JobProgress::Waiting => Some("A rank waits, and no collective has completed for a while."),
        JobProgress::Hung => Some("No rank has made progress for `--hang-timeout`. `--stacks` shows more."),
    };
    unanswered
        .into_iter()
        .chain(without_progress.map(str::to_owned).or(missing_workers(view.status)))
        .collect()
}

fn missing_workers(status: &JobStatus) -> Option<String> {
    let Some(attempt) = status.starting_attempt() else {
        let note =
            "The next attempt has not started. If it waits for a node, the job's output names the node.";
        return (status.state == ShownState::Restarting).then(|| note.to_owned());
    };
    let late = status.nodes.iter().filter(|node| node.is_late_for(attempt));
    let hosts: BTreeSet<_> = late.map(|node| &node.host).collect();
    let place = if hosts.is_empty() { String::new() } else { format!(" on {}", listed(hosts)) };
    Some(quote(&format!("The workers{place} have not started yet.")))
}

fn list(views: &[JobView<'_>], options: TextOptions) -> String {
    let row = |view: &JobView<'_>| {
        let identity = &view.status.identity;
        vec![
            identity.pid.to_string(),
            shown_id(identity).unwrap_or_else(|| "-".to_owned()),
            quote(&identity.host),
            view.status.state.name().to_owned(),
            history::duration(options.now.since(identity.started_at)),
            view.snapshot.ranks.len().to_string(),
            quote(&identity.command),
        ]
    };
    let headings = ["PID", "ID", "HOST", "STATE", "UP", "RANKS", "COMMAND"];
    let fitted = |line: &str| match (without_colour(line), options.screen) {
        (plain, Some(screen)) if length(&plain) > screen.columns => cut(&plain, screen.columns),
        _ => line.to_owned(),
    };
    let lines = join(layout::table(&headings, views.iter().map(row)).lines().map(fitted), "\n");
    lines + "\n`gpulaunch status PID` shows one of these jobs.\n"
}
