//! Reads the texts in which PyTorch's default exporter describes a program.

use std::collections::HashMap;

/// A tensor that the exported module holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Held<'a> {
    /// Its name in the module, such as `fc.weight`.
    pub(super) name: &'a str,
    /// Whether it is a parameter. If not, it is a buffer or a plain attribute.
    pub(super) is_parameter: bool,
}

/// The text between the first `start` and the `end` after it.
fn between<'a>(text: &'a str, start: &str, end: char) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// The tensors of a graph signature, by the names that calls use for them. PyTorch writes it as
/// lines like `p_w: PARAMETER target='w'`, and older versions as a list of `InputSpec`s.
pub(super) fn held_tensors(signature: &str) -> HashMap<&str, Held<'_>> {
    let entries = signature.lines().flat_map(|line| line.split("InputSpec("));
    let held = entries.filter_map(|entry| {
        let name = between(entry, "target='", '\'')?;
        let (head, _) = entry.split_once("target=")?;
        let argument = between(head, "name='", '\'').or(Some(head.split_once(':')?.0))?;
        let is_parameter = head.contains(": PARAMETER") || head.contains("InputKind.PARAMETER");
        Some((argument.trim(), Held { name, is_parameter }))
    });
    held.collect()
}

/// The strings of a Python list.
pub(super) fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split('\'').skip(1).step_by(2)
}

/// One call of a PyTorch op, which one or more ONNX ops came from.
#[derive(Debug, PartialEq)]
pub(super) struct Call<'a> {
    /// The name of the PyTorch op, such as `linear`.
    pub(super) function: &'a str,
    /// The text of each positional argument.
    arguments: Vec<&'a str>,
    /// The tensors among all its arguments, in order.
    pub(super) tensors: Vec<&'a str>,
}

impl<'a> Call<'a> {
    /// Reads `%y : … [target=torch.ops.aten.linear.default](args = (%x, %p_w), kwargs = {})`.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let (head, rest) = text.split_once("](args = (")?;
        let target = head.split_once("target=")?.1;
        let function = target.strip_prefix("torch.ops.aten.").unwrap_or(target);
        let mut depth = 0;
        let positional = rest.rsplit_once("), kwargs")?.0;
        let arguments = positional.split(|letter| {
            match letter {
                '[' | '(' => depth += 1,
                ']' | ')' => depth -= 1,
                _ => {}
            }
            letter == ',' && depth == 0
        });
        let ends_name = |letter: char| !letter.is_alphanumeric() && letter != '_';
        let tensors = rest.split('%').skip(1);
        Some(Self {
            function: function.split('.').next()?,
            arguments: arguments.map(str::trim).collect(),
            tensors: tensors
                .filter_map(|it| it.split(ends_name).next())
                .collect(),
        })
    }

    /// The positional argument at `index`, if it is one tensor.
    pub(super) fn tensor_at(&self, index: usize) -> Option<&'a str> {
        self.arguments.get(index)?.strip_prefix('%')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_a_signature_are_read() {
        let lines = "\n# inputs\np_fc_weight: PARAMETER target='fc.weight'\n\
                     b_mean: BUFFER target='mean' persistent=True\nx: USER_INPUT\n";
        let specs = "ExportGraphSignature(input_specs=[InputSpec(kind=<InputKind.PARAMETER: 2>, \
                     arg=TensorArgument(name='p_fc_weight'), target='fc.weight', persistent=None), \
                     InputSpec(kind=<InputKind.BUFFER: 3>, arg=TensorArgument(name='b_mean'), \
                     target='mean', persistent=True), InputSpec(kind=<InputKind.USER_INPUT: 1>, \
                     arg=TensorArgument(name='x'), target=None, persistent=None)])";
        let held = |name, is_parameter| Held { name, is_parameter };
        let expected = HashMap::from([
            ("p_fc_weight", held("fc.weight", true)),
            ("b_mean", held("mean", false)),
        ]);
        assert_eq!(held_tensors(lines), expected);
        assert_eq!(held_tensors(specs), expected);
    }

    #[test]
    fn a_list_is_one_argument() {
        let text = "%y : [num_users=1] = call_function[target=torch.ops.aten.layer_norm.default]\
                    (args = (%x, [4, 8], None, %p_b), kwargs = {other: %z})";
        let call = Call::parse(text).unwrap();
        assert_eq!(call.function, "layer_norm");
        assert_eq!([2, 3].map(|at| call.tensor_at(at)), [None, Some("p_b")]);
        assert_eq!(call.tensors, ["x", "p_b", "z"]);
    }
}
