//! The command line.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::{Arg, CommandFactory, FromArgMatches, Parser, error::ErrorKind, parser::ValueSource};

use crate::{doctor, run, terminal::print, top, usage, why};

/// The subcommands that are run as a kubectl plugin. Like kubectl, they take flags before their name
/// as well as after it.
const PLUGIN_COMMANDS: [&str; 3] = ["top", "why", "doctor"];

/// Share the memory of NVIDIA GPUs among pods and processes
#[derive(Parser)]
#[command(name = "tranche", version)]
pub enum Command {
    /// Show the GPU memory use and limit of each card, pod and quota
    Top(top::Options),
    /// Explain why a pod is Pending, ran out of GPU memory or was evicted, and how to fix it
    Why(why::Options),
    /// Report the GPU memory that each team has booked, used and wasted, from Prometheus
    Usage(usage::Options),
    /// Check each part of the installation, run a test pod, and say how to fix what fails
    Doctor(doctor::Options),
    /// Run a command under a GPU memory limit, which its child processes share
    Run(run::Options),
    /// Change the share of a command that `tranche run` has started
    Resize(run::resize::Options),
    /// Check that GPU memory limits work with this machine's driver
    SelfTest,
    /// Write the libraries, the C header and the Python package into a new folder
    Unpack {
        /// The folder to create
        folder: PathBuf,
    },
    /// Print a tab-completion script for a shell
    #[command(
        alias = "completion",
        after_help = "For bash: source <(tranche completions bash)"
    )]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(hide = true, name = tranche_node_agent::LIST_CARDS)]
    ListCards { nvml: PathBuf },
    #[command(hide = true, name = tranche_node_agent::host::self_test::SUBCOMMAND)]
    Fill,
    #[command(hide = true, name = tranche_node_agent::host::compute_test::SUBCOMMAND)]
    WaitForCard,
    #[command(hide = true, name = tranche_node_agent::host::compute_test::NEIGHBOUR_SUBCOMMAND)]
    TimeWaits,
    /// Run the webhook, the scheduler extender and the controllers (the Helm chart starts this)
    Operator(Box<tranche_operator::Options>),
    /// Run the node agent and the device plugin (the Helm chart starts this)
    Node(tranche_node_agent::Options),
}

/// Parses a command line, which starts with the program's name.
pub fn parse(
    words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<Command, clap::Error> {
    let words: Vec<OsString> = words.into_iter().map(Into::into).collect();
    // If the flag turns out to be one of the command's own arguments, it must stay as it was.
    match run::join_wait_and_time(&words).map(parse_words) {
        Some(Ok(Command::Run(options))) if options.wait.is_some() => Ok(Command::Run(options)),
        Some(Ok(resize @ Command::Resize(_))) => Ok(resize),
        _ => parse_words(words),
    }
}

fn parse_words(words: Vec<OsString>) -> Result<Command, clap::Error> {
    let mut program = with_global_flags(Command::command());
    let matches = program.try_get_matches_from_mut(words)?;

    // The top level accepts every plugin command's flags, so one may be meant for another command.
    let subcommand = matches
        .subcommand_name()
        .and_then(|name| program.find_subcommand(name));
    let is_given = |flag: &&Arg| {
        flag.is_hide_set()
            && matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    if let Some(subcommand) = subcommand {
        for flag in program.get_arguments().filter(is_given) {
            let is_same = |own: &Arg| own.is_global_set() && own.get_id() == flag.get_id();
            if !subcommand.get_arguments().any(is_same) {
                let message = format!("'{flag}' cannot come before '{}'", subcommand.get_name());
                return Err(program.clone().error(ErrorKind::UnknownArgument, message));
            }
        }
    }
    Command::from_arg_matches(&matches)
}

/// Makes the plugin commands' flags global, and gives the top level a hidden copy of each.
///
/// clap shares the value of a global argument between the levels that define it. The copies are not
/// global themselves, or `run`, `operator` and `node` would inherit them.
fn with_global_flags(program: clap::Command) -> clap::Command {
    let mut copies: Vec<Arg> = Vec::new();
    let program = program.mut_subcommands(|subcommand| {
        if !PLUGIN_COMMANDS.contains(&subcommand.get_name()) {
            return subcommand;
        }
        subcommand.mut_args(|argument| {
            if argument.is_positional() {
                return argument;
            }
            if !copies.iter().any(|copy| copy.get_id() == argument.get_id()) {
                copies.push(argument.clone().hide(true));
            }
            argument.global(true)
        })
    });
    program.args(copies)
}

/// `tranche completions`.
pub fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generators would offer hidden subcommands, so those are left out here.
    let program = Command::command();
    let visible = program
        .get_subcommands()
        .filter(|subcommand| !subcommand.is_hide_set());
    let mut program = clap::Command::new("tranche").subcommands(visible.cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, "tranche", &mut script);
    Ok(print(&String::from_utf8(script)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The command and options that a line stands for.
    fn parsed(line: &str) -> Result<String, ErrorKind> {
        let words = ["tranche"].into_iter().chain(line.split(' '));
        Ok(match parse(words).map_err(|error| error.kind())? {
            Command::Top(options) => format!("top {options:?}"),
            Command::Why(options) => format!("why {options:?}"),
            Command::Doctor(options) => format!("doctor {options:?}"),
            Command::Run(_) => "run".into(),
            _ => "another".into(),
        })
    }

    #[test]
    fn flags_may_come_before_the_command_and_have_a_commands_name_as_their_value() {
        for (before, after) in [
            ("-n doctor top", "top -n doctor"),
            (
                "--context why -An doctor top",
                "top --context why -An doctor",
            ),
            ("-n why why why", "why -n why why"),
            ("-ndoctor why top", "why -ndoctor top"),
            ("-nn why top", "why -nn top"),
            ("--namespace=a why top", "why --namespace=a top"),
            (
                "--insecure-skip-tls-verify why top",
                "why --insecure-skip-tls-verify top",
            ),
            ("-n a why pod b", "why -n a pod b"),
            ("-o json --local top -w", "top -o json --local -w"),
            ("--no-pod doctor", "doctor --no-pod"),
            ("-n a top -n b", "top -n b"),
        ] {
            assert_eq!(parsed(before).unwrap(), parsed(after).unwrap(), "{before}");
        }
        assert!(parsed("-n doctor top").unwrap().contains(r#""doctor""#));
        assert_eq!(parsed("run -m 1Gi -- top").unwrap(), "run");
        assert_eq!(parsed("-h top"), Err(ErrorKind::DisplayHelp));
        assert_eq!(parsed("--version"), Err(ErrorKind::DisplayVersion));
    }

    #[test]
    fn a_flag_of_another_command_is_refused() {
        for line in ["-A doctor", "-n a run -m 1Gi true", "run -n a -m 1Gi true"] {
            assert_eq!(parsed(line), Err(ErrorKind::UnknownArgument), "{line}");
        }
    }
}
