//! `stepserve completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Cli, CommandError, print};

/// Print a shell's completion script
#[derive(Args)]
#[command(after_help = "Example:
  stepserve completions bash > ~/.local/share/bash-completion/completions/stepserve")]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<(), CommandError> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "stepserve", &mut script);
        print(&script).map(drop)
    }
}
