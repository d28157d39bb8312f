//! An exception from libtorch. libtorch gives only text, and this is the one place that reads it.

use std::fmt;

use crate::api::units::parse_size;

/// Displays as its cause alone: the full text can hold pages of the model's source.
#[derive(Debug, Clone)]
pub struct Fault {
    text: String,
}

/// The faults that callers treat specially.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultReason {
    /// A dimension is below the least size that a package was compiled for, as a batch of one row often is.
    DimensionTooSmall,
    /// A dimension differs from the fixed size that a package was compiled for.
    DimensionMismatch,
    /// A GPU's allocator refused a tensor of this size.
    GpuOutOfMemory {
        wanted_bytes: usize,
    },
    Other,
}

impl Fault {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into() }
    }

    /// Before PyTorch 2.15, a package's exception says only that it failed, and the cause is what it `printed`.
    pub(super) fn with_printed(message: &str, printed: &str) -> Self {
        // The error of an operator that the package called says more than the package's own.
        let cause = ["Exception in aoti_torch: ", "Error: "].iter().find_map(|lead| printed.split_once(lead));
        Self::new(cause.filter(|_| message.contains("API call failed")).map_or(message, |(_, cause)| cause))
    }

    pub fn reason(&self) -> FaultReason {
        if self.text.contains("dim value is too small") {
            FaultReason::DimensionTooSmall
        } else if self.text.contains("unmatched dim value") {
            FaultReason::DimensionMismatch
        } else if let Some((_, rest)) = self.text.split_once("Tried to allocate ")
            && let Some(end) = rest.find("B.")
            && let Ok(wanted_bytes) = parse_size(&rest[..=end])
        {
            FaultReason::GpuOutOfMemory { wanted_bytes }
        } else {
            FaultReason::Other
        }
    }

    /// For logs. Code decides by [`Self::reason`].
    pub fn full_text(&self) -> &str {
        &self.text
    }
}

/// The cause of the uncaught C++ exception that ended a process, if its standard error shows one.
pub fn uncaught_exception(log: &str) -> Option<&str> {
    log.lines().rev().find_map(|line| Some(line.split_once("what():")?.1))
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The text must fit a gRPC status, which travels in a header.
        const LONGEST: usize = 600;
        let text = self.text.split("\nException raised from").next().unwrap_or_default();
        // TorchScript puts the cause after its last marked line of source, behind the exception's name. For a traced
        // program a stack comes in between, whose lines read `/path/model.py(12): forward`.
        let is_exception = |line: &&str| {
            line.split_once(": ").is_some_and(|(name, _)| {
                name.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter))
                    && (name.ends_with("Error") || name.ends_with("Exception") || name.contains('.'))
            })
        };
        let cause: Vec<&str> = match text.rsplit_once("<--- HERE") {
            Some((_, tail)) if tail.lines().any(|line| is_exception(&line)) => {
                tail.lines().skip_while(|line| !is_exception(line)).collect()
            }
            _ => text.lines().collect(),
        };
        let words: Vec<&str> = cause.iter().flat_map(|line| line.split_whitespace()).collect();
        write!(f, "{:.LONGEST$}", words.join(" "))
    }
}

impl From<tch::TchError> for Fault {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(text) => Self::new(text),
            other => Self::new(other.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_is_read_from_libtorchs_words() {
        let reason = |text| Fault::new(text).reason();
        assert_eq!(reason("input_handles[0]: dim value is too small at 0"), FaultReason::DimensionTooSmall);
        assert_eq!(reason("input_handles[1]: unmatched dim value at 1"), FaultReason::DimensionMismatch);
        assert_eq!(
            reason(
                "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 16.00 GiB."
            ),
            FaultReason::GpuOutOfMemory { wanted_bytes: 3 << 29 }
        );
        assert_eq!(reason("index out of range"), FaultReason::Other);
    }

    #[test]
    fn a_package_that_says_only_that_it_failed_gets_the_cause_that_it_printed() {
        let (failed, printed) = ("run_func_(...) API call failed at runner.cpp", "Error: outer\n");
        let cause = |message, printed| Fault::with_printed(message, printed).to_string();
        assert_eq!(cause(failed, printed), "outer");
        assert_eq!(cause(failed, "Error: outer\nException in aoti_torch: inner\n"), "inner");
        assert_eq!([cause(failed, ""), cause("bad index", printed)], [failed, "bad index"]);
    }

    #[test]
    fn torchscript_traceback_is_cut_down_to_its_cause() {
        let text = "The following operation failed in the TorchScript interpreter.\nTraceback:\n  File \"a.py\"\n    \
                    raise ValueError(\"no\")\n    ~~~~~ <--- HERE\n    y: int = 1\nbuiltins.ValueError: row is\nnegative\n";
        assert_eq!(Fault::new(text).to_string(), "builtins.ValueError: row is negative");
    }

    #[test]
    fn the_stack_of_a_traced_program_is_not_taken_for_its_cause() {
        let stack = "/lib/torch/nn/modules/module.py(1790): _call_impl\n".repeat(30);
        let text =
            format!("  ~~~ <--- HERE\n\nTraceback of TorchScript, original code:\n{stack}RuntimeError: no\n");
        assert_eq!(Fault::new(text).to_string(), "RuntimeError: no");
    }

    #[test]
    fn cpp_backtrace_is_left_out() {
        assert_eq!(
            Fault::new("bad index\nException raised from f at x.cpp:1\nframe #0").to_string(),
            "bad index"
        );
    }
}
