//! The protocol's metadata, configuration, statistics and index as REST bodies, with Triton's spelling.

use serde_json::{Value, json};

use crate::wire::proto::inference::model_config::SchedulingChoice;
use crate::wire::proto::inference::model_metadata_response::TensorMetadata;
use crate::wire::proto::inference::repository_index_response::ModelIndex;
use crate::wire::proto::inference::{
    ModelConfig, ModelInput, ModelMetadataResponse, ModelOutput, ModelStatistics, ServerMetadataResponse,
    StatisticDuration,
};

fn each<T>(items: &[T], write: impl Fn(&T) -> Value) -> Value {
    items.iter().map(write).collect()
}

pub fn server(server: &ServerMetadataResponse) -> Value {
    json!({"name": server.name, "version": server.version, "extensions": server.extensions})
}

pub fn metadata(model: &ModelMetadataResponse) -> Value {
    let tensor = |tensor: &TensorMetadata| json!({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape});
    json!({
        "name": model.name,
        "versions": model.versions,
        "platform": model.platform,
        "inputs": each(&model.inputs, tensor),
        "outputs": each(&model.outputs, tensor),
        "optional_inputs": each(&model.optional_inputs, tensor),
        "optional_outputs": each(&model.optional_outputs, tensor),
    })
}

pub fn config(config: &ModelConfig) -> Value {
    let input = |input: &ModelInput| {
        let ModelInput { name, dims, optional, .. } = input;
        json!({"name": name, "data_type": input.data_type().as_str_name(), "dims": dims, "optional": optional})
    };
    let output = |output: &ModelOutput| json!({"name": output.name, "data_type": output.data_type().as_str_name(), "dims": output.dims});
    let mut body = json!({
        "name": config.name,
        "platform": config.platform,
        "backend": config.backend,
        "max_batch_size": config.max_batch_size,
        "input": each(&config.input, input),
        "output": each(&config.output, output),
        "model_transaction_policy": {"decoupled": config.model_transaction_policy.unwrap_or_default().decoupled},
    });
    match config.scheduling_choice {
        Some(SchedulingChoice::DynamicBatching(batching)) => {
            body["dynamic_batching"]["max_queue_delay_microseconds"] =
                batching.max_queue_delay_microseconds.into()
        }
        Some(SchedulingChoice::SequenceBatching(batching)) => {
            body["sequence_batching"]["max_sequence_idle_microseconds"] =
                batching.max_sequence_idle_microseconds.into()
        }
        None => {}
    }
    body
}

pub fn statistics(models: &[ModelStatistics]) -> Value {
    let duration = |duration: Option<StatisticDuration>| {
        let StatisticDuration { count, ns } = duration.unwrap_or_default();
        json!({"count": count, "ns": ns})
    };
    let model = |model: &ModelStatistics| {
        let times = model.inference_stats.unwrap_or_default();
        json!({
            "name": model.name,
            "version": model.version,
            "last_inference": model.last_inference,
            "inference_count": model.inference_count,
            "execution_count": model.execution_count,
            "inference_stats": {
                "success": duration(times.success),
                "fail": duration(times.fail),
                "queue": duration(times.queue),
                "compute_input": duration(times.compute_input),
                "compute_infer": duration(times.compute_infer),
                "compute_output": duration(times.compute_output),
                // There is no response cache, but perf_analyzer reads these unchecked.
                "cache_hit": duration(None),
                "cache_miss": duration(None),
            },
        })
    };
    json!({"model_stats": each(models, model)})
}

pub fn index(models: &[ModelIndex]) -> Value {
    each(
        models,
        |ModelIndex { name, version, state, reason }| json!({"name": name, "version": version, "state": state, "reason": reason}),
    )
}
