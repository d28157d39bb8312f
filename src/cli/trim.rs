//! `stepserve trim`.

#[derive(clap::Args)]
pub struct Trim {}

impl Trim {
    pub async fn run(self) -> Result<(), super::Failure> {
        Err(super::Failure::Input("not built yet".into()))
    }
}
