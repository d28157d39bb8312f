//! A step's indices and masks, worked out on the device before any layer runs.

use tch::{Kind, TchError, Tensor};

use super::indices::Indices;
use super::padded::Padded;
use super::plan::{GroupShape, StepShape};
use super::ragged::Ragged;
use crate::llm::model::architecture::Architecture;

/// A [`Plan`](super::plan::Plan) as tensors.
pub struct Batch {
    pub tokens: Tensor,
    pub positions: Tensor,
    /// Where in the cache each row goes.
    pub slots: Tensor,
    pub wanted_rows: Tensor,
    pub groups: Vec<AttentionGroup>,
}

pub enum AttentionGroup {
    Padded(Padded),
    Ragged(Ragged),
}

impl Batch {
    /// The host reads no index here, so a captured graph serves every step of this shape.
    pub fn new(
        shape: &StepShape,
        indices: &mut Indices,
        (architecture, kind): (&Architecture, Kind),
    ) -> Result<Self, TchError> {
        let rows = shape.groups.iter().map(|group| group.tokens()).sum();
        let mut batch = Self {
            wanted_rows: indices.take([shape.logit_rows])?,
            tokens: indices.take([rows])?,
            positions: indices.take([rows])?,
            slots: indices.take([rows])?,
            groups: Vec::new(),
        };
        let mut first_row = 0;
        for &group in &shape.groups {
            let positions = batch.positions.f_narrow(0, first_row, group.tokens() as i64)?;
            batch.groups.push(match group {
                GroupShape::Padded { sequences, keys, .. } => {
                    let positions = positions.f_view([sequences as i64, -1])?;
                    AttentionGroup::Padded(Padded::new(
                        first_row,
                        &positions,
                        keys,
                        indices,
                        (architecture, kind),
                    )?)
                }
                GroupShape::Ragged { blocks, .. } => {
                    AttentionGroup::Ragged(Ragged::new(first_row, &positions, blocks, indices, architecture)?)
                }
            });
            first_row += group.tokens() as i64;
        }
        Ok(batch)
    }
}
