//! `stepserve check`.

#[derive(clap::Args)]
pub struct Check {}

impl Check {
    pub fn run(self) -> Result<(), super::Failure> {
        Err(super::Failure::Input("not built yet".into()))
    }
}
