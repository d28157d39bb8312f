//! `stepserve replay`.

#[derive(clap::Args)]
pub struct Replay {}

impl Replay {
    pub fn run(self) -> Result<(), super::Failure> {
        Err(super::Failure::Input("not built yet".into()))
    }
}
