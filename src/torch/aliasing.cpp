// Which copies a step can do without: of inputs that the program only reads, and of outputs that it has let go.

#include "shim.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/lower_tuples.h>

#include <algorithm>

namespace {

using torch::jit::AliasDb;
using torch::jit::Block;
using torch::jit::Node;

// A custom operator's schema may leave a write out.
bool is_custom(const Node& node) { return !node.kind().is_aten() && !node.kind().is_prim(); }

// Operators that are built from others may return their argument although their schema shows no alias, as
// `dropout` and `type_as` do. The usual layers are known not to.
bool may_hide_an_alias(const Node& node) {
  const auto* schema = node.maybeSchema();
  if (!schema) return false;
  const std::string_view name = node.kind().toUnqualString();
  if (name.find("unsafe") != name.npos) return true;
  if (name == "linear" || name == "matmul" || name == "batch_norm" || name == "layer_norm" ||
      name.starts_with("conv")) {
    return false;
  }
  const auto known = c10::Dispatcher::singleton().findSchema(schema->operator_name());
  return known && known->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !schema->hasAnyAliasInfo();
}

bool may_write_unseen(const Block& block, const AliasDb& aliases) {
  for (const Node* node : block.nodes()) {
    if (is_custom(*node)) return true;
    for (const auto* result : node->outputs()) {
      if (aliases.hasWriters(result) && may_hide_an_alias(*node)) return true;
    }
    for (const Block* inner : node->blocks()) {
      if (may_write_unseen(*inner, aliases)) return true;
    }
  }
  return false;
}

// By assigning to one, or by changing a list or dict that one holds.
bool may_change_attributes(const Block& block, const AliasDb& aliases) {
  for (const Node* node : block.nodes()) {
    if (node->kind() == c10::prim::SetAttr) return true;
    if (node->kind() == c10::prim::GetAttr) {
      const auto kind = node->output()->type()->kind();
      const bool is_container = kind == c10::TypeKind::ListType || kind == c10::TypeKind::DictType;
      if (is_container && aliases.hasWriters(node->output())) return true;
    }
    for (const Block* inner : node->blocks()) {
      if (may_change_attributes(*inner, aliases)) return true;
    }
  }
  return false;
}

}  // namespace

// The analysis takes it that inputs may alias each other and the module's tensors, so it answers for all at once.
Effects effects_of(torch::jit::Graph& forward) {
  const auto graph = forward.copy();
  torch::jit::Inline(*graph);
  const AliasDb aliases(graph);
  Effects effects{may_write_unseen(*graph->block(), aliases), may_change_attributes(*graph->block(), aliases)};
  // A tensor that passes through a tuple would count as an alias of every input.
  torch::jit::LowerSimpleTuples(graph);
  const AliasDb lowered(graph);
  // The first input is the module itself.
  for (const auto* input : graph->inputs().slice(1)) effects.writes_inputs |= lowered.hasWriters(input);
  return effects;
}

// Whether it fills memory from an allocator, which nothing but `outputs` refers to.
bool is_exclusive(const at::Tensor& output, const std::vector<at::Tensor>& outputs) {
  if (!output.has_storage()) return false;
  const auto& storage = output.storage();
  if (!storage.allocator() || storage.nbytes() != output.nbytes()) return false;
  size_t views = 0;
  for (auto other = outputs.begin(); other != outputs.end(); ++other) {
    if (!other->has_storage() || !other->storage().is_alias_of(storage)) continue;
    const auto is_same = [&](const at::Tensor& tensor) { return tensor.is_same(*other); };
    if (other->use_count() != static_cast<size_t>(std::count_if(outputs.begin(), outputs.end(), is_same))) return false;
    views += std::none_of(outputs.begin(), other, is_same);
  }
  return storage.use_count() == views;
}
