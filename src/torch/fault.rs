//! An exception from libtorch.

use std::fmt;

/// Displays as its cause alone: the full text can hold pages of the model's source.
#[derive(Debug, Clone)]
pub struct Fault {
    text: String,
}

impl Fault {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into() }
    }

    pub fn full_text(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // It must fit a status, which travels in a header.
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
