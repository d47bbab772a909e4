//! The command line, in our spelling and in both peers'. Nothing here makes a system call.

pub mod command;
mod merge;
mod options;
mod unsupported;
mod values;
mod words;

use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgMatches, Command, FromArgMatches};

pub use self::command::Tool;
use self::options::{Options, Owner, Spec};
use self::words::Words;
use crate::accelerate::Given;
use crate::model::environment::Environment;
use crate::model::source::{Source, Sourced};
use crate::request::{Format, Mode, Persona, Target, TargetKind};
use crate::text::printable;

/// Variables that stand in for an option, beside torchrun's `PET_*`.
const FALLBACKS: [(&str, &str); 4] = [
    ("allow", "GPULAUNCH_ALLOW"),
    ("shutdown-timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
    ("exit-barrier-timeout", "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"),
    ("log-line-prefix-template", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
];

#[derive(Debug)]
pub enum Invocation {
    Job(Box<Job>),
    Tool(Tool),
    /// We stand in for `accelerate`, and this is one of its other subcommands.
    RealAccelerate,
}

/// A launch or a check as it was typed, before any file is read.
#[derive(Debug)]
pub struct Job {
    mode: Mode,
    options: Options,
    persona: Persona,
    arguments: Vec<OsString>,
    accelerate: Given,
    /// Something was given that only torchrun has.
    is_torchruns: bool,
    target: Option<Target>,
}

/// `arguments` begin with our own name. Help and the version come as errors, as is clap's way.
pub fn parse(arguments: &[OsString], environment: &Environment) -> Result<Invocation, clap::Error> {
    let name = arguments.first().and_then(|name| Path::new(name).file_name()?.to_str());
    let after = |count: usize| arguments.get(count..).unwrap_or_default();
    let first = after(1).first().and_then(|word| word.to_str());
    let (persona, is_check, words) = match (name, first) {
        (Some("torchrun"), _) => (Persona::Torchrun, false, after(1)),
        (Some("accelerate-launch"), _) => (Persona::Accelerate, false, after(1)),
        (Some("accelerate"), Some("launch")) => (Persona::Accelerate, false, after(2)),
        (Some("accelerate"), _) => return Ok(Invocation::RealAccelerate),
        // What is left when only the first word of `accelerate launch` is changed.
        (_, Some("launch")) => (Persona::Gpulaunch, false, after(2)),
        (_, Some("check")) => (Persona::Gpulaunch, true, after(2)),
        (_, Some(word)) if word == "help" || <Tool as clap::Subcommand>::has_subcommand(word) => {
            let matches = command::whole().try_get_matches_from(arguments)?;
            return Tool::from_arg_matches(&matches).map(Invocation::Tool);
        }
        _ => (Persona::Gpulaunch, false, after(1)),
    };

    let specs = command::specs();
    let mut words = words::split(words, &specs);
    let for_check = specs.iter().filter(|spec| spec.owner == Owner::Check && !is_check);
    if let Some(spelling) = for_check.filter_map(|spec| words.spellings.get(&spec.name)).next() {
        let problem = format!("`{spelling}` cannot be used to launch: it belongs to `gpulaunch check`");
        return Err(usage_error(&mut command::launch(&specs), &problem));
    }
    let mut command = if is_check { command::check(&specs) } else { command::launch(&specs) };
    let typed = std::iter::once(OsString::new()).chain(std::mem::take(&mut words.options));
    let matches = command.try_get_matches_from_mut(typed).map_err(|error| match error.kind() {
        // Only the whole definition knows the subcommands, and a launch need not pay for it.
        ErrorKind::DisplayHelp if !is_check => whole_help(arguments).unwrap_or(error),
        ErrorKind::UnknownArgument => with_our_tip(error),
        _ => error,
    })?;

    let mut job = Job {
        mode: if is_check { Mode::Check } else { Mode::Launch },
        options: Options::default(),
        persona,
        arguments: after(1).to_vec(),
        accelerate: Given::default(),
        is_torchruns: persona == Persona::Torchrun,
        target: None,
    };
    let complete = |job: &mut Job| {
        job.take_options(&specs, &matches, &words, environment)?;
        job.take_target(&words)
    };
    complete(&mut job).map_err(|problem| usage_error(&mut command, &problem))?;
    Ok(match &job.options.print_completion {
        Some(shell) => Invocation::Tool(Tool::Completions { shell: shell.value }),
        None => Invocation::Job(Box::new(job)),
    })
}

fn whole_help(arguments: &[OsString]) -> Option<clap::Error> {
    let flag = if arguments.iter().any(|word| word == "--help") { "--help" } else { "-h" };
    command::whole().try_get_matches_from(["gpulaunch", flag]).err()
}

/// clap would advise a `--` before the option, which here makes it the command.
fn with_our_tip(mut error: clap::Error) -> clap::Error {
    let tip = "options for your script go after its name";
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}

/// What went wrong in the shell, where the word in the target's place cannot have been meant as one.
fn slip_before_the_target(name: &OsStr) -> Option<&'static str> {
    let name = name.to_string_lossy();
    let word = name.trim_start();
    match name.chars().next() {
        None => Some("look for a shell variable in quotes that is not set"),
        Some('\r') => {
            Some("the shell script has Windows line endings, which spoil the `\\` that ends a line")
        }
        Some(' ' | '\t') if word.is_empty() || word.starts_with('-') => {
            Some("look for a space after a `\\` that should end its line")
        }
        Some('\u{2010}'..='\u{2015}' | '\u{2212}') => {
            Some("an option starts with `--`, not with a typographic dash")
        }
        Some(_) => None,
    }
}

fn usage_error(command: &mut Command, problem: &str) -> clap::Error {
    command.error(ErrorKind::ValueValidation, printable(problem))
}

impl Job {
    fn take_options(
        &mut self,
        specs: &[Spec],
        matches: &ArgMatches,
        words: &Words,
        environment: &Environment,
    ) -> Result<(), String> {
        for spec in specs {
            for text in self.texts(spec, matches, words, environment) {
                let (shown, source) = (text.value.display(), text.source.clone());
                let is_fallback = FALLBACKS.iter().any(|(_, name)| source == Source::variable(*name));
                self.is_torchruns |= spec.owner.is_only_torchruns() && !is_fallback;
                self.take(spec, text)
                    .map_err(|why| format!("`{shown}` from {source} is not valid: {why}"))?;
            }
        }
        if self.options.dry_run.is_some() && self.mode == Mode::Launch {
            self.mode = Mode::DryRun;
        }
        match (&self.options.format, self.mode) {
            (Some(format), Mode::Launch) if format.value != Format::Text => {
                Err("`--format` is for `check` and `--dry-run`; for a launch, use `--report FILE`".to_owned())
            }
            _ if self.options.smoke.is_some() && self.options.assume_gpus.is_some() => {
                Err("`--smoke` needs the real GPUs, and `--assume-gpus` looks at none".to_owned())
            }
            _ => Ok(()),
        }
    }

    /// Each value given for an option, the one that wins last.
    fn texts<'a>(
        &self,
        spec: &Spec,
        matches: &'a ArgMatches,
        words: &Words,
        environment: &'a Environment,
    ) -> Vec<Sourced<&'a OsStr>> {
        let variable = |name: &str| {
            let value = environment.get_os(name).filter(|value| !value.is_empty())?;
            Some(Source::variable(name).gave(value))
        };
        let fallback = FALLBACKS.iter().find(|(option, _)| *option == spec.name);
        let fallback = fallback.and_then(|(_, name)| variable(name));
        let Some(spelling) = words.spellings.get(&spec.name) else {
            let pet = spec.variable().filter(|_| self.persona != Persona::Accelerate);
            return pet.and_then(|name| variable(&name)).or(fallback).into_iter().collect();
        };
        let typed: Vec<_> = match spec.value {
            Some(_) => matches.get_raw(&spec.name).into_iter().flatten().collect(),
            None => vec![OsStr::new("true")],
        };
        let typed = typed.into_iter().map(|text| Source::flag(spelling).gave(text));
        fallback.filter(|_| spec.owner == Owner::Ours).into_iter().chain(typed).collect()
    }

    fn take(&mut self, spec: &Spec, text: Sourced<&OsStr>) -> Result<(), String> {
        if spec.value.is_none() && !values::truth(&text.value.to_string_lossy())? {
            Ok(())
        } else if spec.owner == Owner::AccelerateTable {
            let value = <String as values::Value>::parse(text.value)?;
            self.accelerate.insert(spec.name.replace('-', "_"), text.source.gave(value));
            Ok(())
        } else {
            self.options.set(&spec.name, text)
        }
    }

    fn take_target(&mut self, words: &Words) -> Result<(), String> {
        let Options { module, no_python, run_path, print_completion, .. } = &self.options;
        let is_ours = words.after_separator && self.persona == Persona::Gpulaunch;
        let kind = match (run_path, module, no_python) {
            (Some(_), _, _) => TargetKind::RunPath,
            (None, Some(module), Some(no_python)) => {
                return Err(format!(
                    "{} needs Python, and {} leaves it out",
                    module.source, no_python.source
                ));
            }
            (None, Some(_), None) => TargetKind::Module,
            (None, None, Some(_)) => TargetKind::Executable,
            (None, None, None) if is_ours => TargetKind::Command,
            (None, None, None) => TargetKind::Script,
        };
        let Some((name, arguments)) = words.target.split_first() else {
            let needs_one = self.mode != Mode::Check && print_completion.is_none();
            return if needs_one {
                Err("nothing to run: try `gpulaunch -- python train.py`".into())
            } else {
                Ok(())
            };
        };
        if let Some(slip) = slip_before_the_target(name) {
            return Err(format!("`{}` stands where the script should: {slip}", name.display()));
        }
        if name == "check" && kind == TargetKind::Script && self.persona == Persona::Gpulaunch {
            return Err("`check` goes first, before any option".to_owned());
        }
        // argparse drops one `--`: the one before the script, or else one right after it.
        let dropped = !words.after_separator && arguments.first().is_some_and(|word| word == "--");
        let arguments = arguments[usize::from(dropped)..].to_vec();
        self.target = Some(Target { kind, name: name.clone(), arguments, templated: !is_ours });
        Ok(())
    }
}

#[cfg(test)]
mod tests;
