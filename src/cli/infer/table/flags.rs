//! The flags that settle what a table leaves in doubt.

use clap::{Args, ValueEnum};

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "CSV files")]
pub struct TableFlags {
    /// The table has a header, even if that holds numbers
    #[arg(long, conflicts_with = "no_header")]
    pub header: bool,
    /// Every line of the table is data
    #[arg(long)]
    pub no_header: bool,
    /// The decimal mark. The other one may group thousands [default: told from the numbers]
    #[arg(long, value_name = "MARK")]
    pub decimal: Option<DecimalMark>,
    /// Take the lines as one series in the file's order, whatever the other columns say
    #[arg(long)]
    pub keep_order: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}
