//! A version's measured memory: its weights, what its steps need while they run, and what they leave behind.

use super::spec::Stage;
use crate::api::units::show_size;
use crate::memory::{Purpose, Reservation};
use crate::torch::{Device, HostCharge, MemoryMeter};

/// A program that has kept this much, or a sixteenth of the budget, is named in the log.
const SUSPECT_RETAINED_BYTES: usize = 64 << 20;

pub struct Weights {
    device: Device,
    tensors: Reservation,
    /// A package allocates these for itself.
    package: Reservation,
    _charge: Option<HostCharge>,
}

impl Weights {
    /// `None` when the package's weights do not fit.
    pub fn reserve(
        version: (&str, u64),
        device: Device,
        tensor_bytes: usize,
        package_bytes: usize,
    ) -> Option<Self> {
        let ledger = device.ledger();
        let is_charged = device.is_cpu() && ledger.limits_packages();
        Some(Self {
            _charge: if is_charged { Some(HostCharge::new(package_bytes)?) } else { None },
            tensors: ledger.account(version, Purpose::Weights).reserve(tensor_bytes),
            package: ledger.account(version, Purpose::PackageWeights).reserve(package_bytes),
            device,
        })
    }

    pub fn budgeted_bytes(&self) -> usize {
        self.tensors.bytes() + if self.device.ledger().limits_packages() { self.package.bytes() } else { 0 }
    }
}

/// The memory of one step.
pub struct StepUsage {
    stage: Stage,
    rows: usize,
    input_bytes: usize,
    /// Inputs that it did not have to gather, although another step may.
    pub reused_bytes: usize,
    peak_bytes: usize,
    /// Tensors that outlive it and are not state.
    retained_bytes: isize,
}

impl StepUsage {
    /// `input_bytes` are those of one row.
    pub fn new(stage: Stage, rows: usize, input_bytes: usize) -> Self {
        Self { stage, rows, input_bytes, reused_bytes: 0, peak_bytes: 0, retained_bytes: 0 }
    }

    /// Adds what `meter` measured of the launch or the commit, during which state grew by `state_bytes`.
    pub fn add(mut self, meter: &MemoryMeter, state_bytes: isize) -> Self {
        self.peak_bytes = self.peak_bytes.max(meter.peak_bytes());
        self.retained_bytes += meter.growth_bytes() - state_bytes;
        self
    }
}

pub struct VersionUsage {
    /// What a step of one row takes, by the binary logarithm of its inputs' bytes. Zero where none has run.
    by_size: [usize; usize::BITS as usize],
    start_bytes: usize,
    /// The least that a step of one row has taken.
    least_bytes: Option<usize>,
    working: Reservation,
    retained: Reservation,
    warn_at_bytes: usize,
}

impl VersionUsage {
    pub fn new(device: Device, version: (&str, u64)) -> Self {
        let ledger = device.ledger();
        Self {
            by_size: [0; _],
            start_bytes: 0,
            least_bytes: None,
            working: ledger.account(version, Purpose::Working).reserve(0),
            retained: ledger.account(version, Purpose::Retained).reserve(0),
            warn_at_bytes: SUSPECT_RETAINED_BYTES.min(ledger.limit_bytes() / 16),
        }
    }

    /// What a step of one row is expected to take, going by the latest with inputs of about this size, or smaller.
    pub fn working_bytes(&self, input_bytes: usize, starts: bool) -> usize {
        let known = self.by_size[..=size_class(input_bytes)].iter().rfind(|&&bytes| bytes > 0);
        let bytes = known.copied().unwrap_or(0).max(if starts { self.start_bytes } else { 0 });
        // Allocators round up.
        bytes + bytes / 8
    }

    pub fn least_working_bytes(&self) -> usize {
        self.least_bytes.unwrap_or(0)
    }

    pub fn note_working(&mut self, step: &StepUsage) {
        let bytes = (step.peak_bytes + step.reused_bytes) / step.rows;
        let known = match step.stage {
            Stage::Start => &mut self.start_bytes,
            _ => &mut self.by_size[size_class(step.input_bytes)],
        };
        // A batch spreads fixed costs over its rows, so its figure may raise the estimate but not lower it.
        *known = if step.rows == 1 { bytes } else { bytes.max(*known) };
        self.working.resize(*known);
        if step.rows == 1 && step.stage == Stage::Step {
            self.least_bytes = Some(bytes.min(self.least_bytes.unwrap_or(bytes)));
        }
    }

    pub fn note_retained(&mut self, step: &StepUsage, model: &str, version: u64) {
        let bytes = self.retained.bytes().saturating_add_signed(step.retained_bytes);
        self.retained.resize(bytes);
        if bytes > self.warn_at_bytes {
            self.warn_at_bytes = bytes * 2;
            let retained = show_size(bytes);
            tracing::warn!(
                model,
                version,
                retained,
                "a program keeps tensors from its steps, and may be leaking"
            );
        }
    }
}

fn size_class(bytes: usize) -> usize {
    bytes.max(1).ilog2() as usize
}
