//! The server and its models, as the protocol's metadata, configuration, statistics and index describe them.

use std::time::{Duration, UNIX_EPOCH};

use super::proto::inference::model_config::SchedulingChoice;
use super::proto::inference::model_metadata_response::TensorMetadata;
use super::proto::inference::repository_index_response::ModelIndex;
use super::proto::inference::{
    DataType, InferStatistics, ModelConfig, ModelDynamicBatching, ModelInput, ModelMetadataResponse,
    ModelOutput, ModelSequenceBatching, ModelStatistics, ModelTransactionPolicy, ServerMetadataResponse,
    StatisticDuration,
};
use super::text;
use crate::api::{Advertise, DType, ModelInfo, TensorInfo};
use crate::registry::{Model, ModelState, Version};

pub const READY: &str = "READY";
/// In `grpc.health.v1` the empty service name stands for readiness, as in Triton, so liveness needs its own.
pub const LIVENESS: &str = "liveness";
const EXTENSIONS: [&str; 8] = [
    "binary_tensor_data",
    "classification",
    "sequence",
    "schedule_policy",
    "parameters",
    "model_configuration",
    "model_repository",
    "statistics",
];

pub fn server() -> ServerMetadataResponse {
    let (name, version) = (env!("CARGO_PKG_NAME").into(), env!("CARGO_PKG_VERSION").into());
    ServerMetadataResponse { name, version, extensions: EXTENSIONS.map(String::from).into() }
}

fn info(version: &Version) -> ModelInfo {
    match version {
        Version::Program(version, _) => version.info(),
        Version::Language(_) => text::info(),
    }
}

pub fn metadata(model: &Model, version: &Version) -> ModelMetadataResponse {
    let info = info(version);
    let row_axis = (info.max_batch > 0).then_some(-1);
    let tensor = |TensorInfo { name, dtype, dims }| TensorMetadata {
        name,
        datatype: dtype.wire_name().into(),
        shape: row_axis.into_iter().chain(dims).collect(),
    };
    ModelMetadataResponse {
        name: model.name.clone(),
        versions: model.versions.keys().map(u64::to_string).collect(),
        platform: info.platform.into(),
        inputs: info.inputs.into_iter().map(tensor).collect(),
        outputs: info.outputs.into_iter().map(tensor).collect(),
        optional_inputs: info.optional_inputs.into_iter().map(tensor).collect(),
        optional_outputs: info.optional_outputs.into_iter().map(tensor).collect(),
    }
}

pub fn config(model: &Model, version: &Version) -> ModelConfig {
    let info = info(version);
    let data_type = |dtype: DType| {
        DataType::from_str_name(&format!("TYPE_{dtype}")).unwrap_or(DataType::TypeString).into()
    };
    let input = |TensorInfo { name, dtype, dims }| ModelInput {
        name,
        data_type: data_type(dtype),
        dims,
        optional: info.max_batch == 0,
    };
    let output = |TensorInfo { name, dtype, dims }| ModelOutput { name, data_type: data_type(dtype), dims };
    let scheduling = match info.advertise {
        Advertise::Sequence => SchedulingChoice::SequenceBatching(ModelSequenceBatching {
            max_sequence_idle_microseconds: info.idle_timeout.as_micros() as u64,
        }),
        Advertise::Plain | Advertise::Decoupled => SchedulingChoice::DynamicBatching(ModelDynamicBatching {
            max_queue_delay_microseconds: info.max_wait.as_micros() as u64,
        }),
    };
    ModelConfig {
        name: model.name.clone(),
        platform: info.platform.into(),
        backend: "stepserve".into(),
        max_batch_size: info.max_batch as i32,
        input: info.inputs.into_iter().map(input).collect(),
        output: info.outputs.into_iter().map(output).collect(),
        scheduling_choice: (info.max_batch > 0).then_some(scheduling),
        model_transaction_policy: Some(ModelTransactionPolicy {
            decoupled: info.advertise == Advertise::Decoupled,
        }),
    }
}

pub fn statistics(model: &Model, version: &Version) -> ModelStatistics {
    let totals = version.statistics().read();
    let duration = |count, time: Duration| Some(StatisticDuration { count, ns: time.as_nanos() as u64 });
    let since_epoch =
        totals.last_success.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    ModelStatistics {
        name: model.name.clone(),
        version: version.number().to_string(),
        last_inference: since_epoch.as_millis() as u64,
        inference_count: totals.rows,
        execution_count: totals.batches,
        inference_stats: Some(InferStatistics {
            success: duration(totals.successes, totals.success_time),
            fail: duration(totals.failures, totals.failure_time),
            queue: duration(totals.successes, totals.timing.queue),
            compute_input: duration(totals.successes, totals.timing.input),
            compute_infer: duration(totals.successes, totals.timing.program),
            compute_output: duration(totals.successes, totals.timing.output),
        }),
    }
}

pub fn index(name: String, state: ModelState) -> Vec<ModelIndex> {
    let row = |version, state: &str, reason| ModelIndex {
        name: name.clone(),
        version,
        state: state.into(),
        reason,
    };
    match state {
        ModelState::Ready(model) => {
            model.versions.keys().map(|version| row(version.to_string(), READY, String::new())).collect()
        }
        ModelState::Loading => vec![row(String::new(), "LOADING", String::new())],
        ModelState::Unavailable(reason) => vec![row(String::new(), "UNAVAILABLE", reason)],
    }
}
