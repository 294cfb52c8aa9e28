//! Half precision for any model. Matrix products and convolutions get `f16` weights and operands.
//! The ops that need range, such as softmax and the normalisations, keep their own types.

use std::collections::HashSet;

use anyhow::Result;
use half::f16;
use poprun_runtime::{Builder, DType, Graph, Node, TensorId, TensorInfo};

use crate::scoring::rewrite::Rewriter;

const PRODUCTS: [&str; 4] = ["Conv", "ConvTranspose", "Gemm", "MatMul"];
/// These only select or move their elements, so `f16` passes through them with no rounding.
const EXACT: [&str; 6] = [
    "Flatten",
    "Identity",
    "MaxPool",
    "Relu",
    "Reshape",
    "Transpose",
];

/// The model with only its first output.
pub fn convert(model: &Graph) -> Result<Graph> {
    let output = crate::scoring::first_output(model)?;
    let is_product = |node: &Node| PRODUCTS.contains(&node.op_type());
    let mut operands = HashSet::new();
    for node in model.nodes().iter().rev() {
        if is_product(node)
            || (EXACT.contains(&node.op_type()) && operands.contains(&node.outputs()[0]))
        {
            operands.extend(node.inputs().iter().flatten().copied());
        }
    }
    let (mut rewriter, nodes) = Rewriter::new(model, &[output], |info, value| {
        match operands.contains(&info.id()) {
            true => value.to_f32().mapv(f16::from_f32).into(),
            false => value.clone(),
        }
    })?;
    for node in nodes {
        rewriter.add(node, |builder, original, copy| match node.op_type() {
            _ if is_product(node) && original.dtype().is_float() => {
                cast(builder, original, copy, DType::F16)
            }
            op_type if EXACT.contains(&op_type) => Ok(copy),
            _ => cast(builder, original, copy, original.dtype()),
        })?;
    }
    rewriter.builder.output(rewriter.copy_of(output)?)?;
    Ok(rewriter.builder.finish())
}

/// Casts each tensor to each type at most once.
fn cast(
    builder: &mut Builder,
    original: &TensorInfo,
    copy: TensorId,
    to: DType,
) -> Result<TensorId> {
    if builder.graph().info(copy)?.dtype() == to {
        return Ok(copy);
    }
    let name = format!("{}:as_{to}", original.name());
    if let Ok(earlier) = builder.graph().tensor(&name) {
        return Ok(earlier);
    }
    let cast = builder.cast(copy, to)?;
    builder.rename(cast, &name)?;
    Ok(cast)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::BuiltIn;

    #[test]
    fn a_built_in_model_is_f16_after_one_cast() {
        let half = convert(&BuiltIn::Cnn.graph(2, &[1, 8, 8], 10, 0).unwrap()).unwrap();
        assert!(
            half.variables()
                .all(|variable| variable.dtype() == DType::F16)
        );
        assert_eq!(
            half.nodes()
                .iter()
                .filter(|node| node.op_type() == "Cast")
                .count(),
            1
        );
        assert!(
            half.nodes()
                .iter()
                .all(|node| half.info(node.outputs()[0]).unwrap().dtype() == DType::F16)
        );
    }
}
