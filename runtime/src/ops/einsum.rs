//! Einstein sums, as matrix products of one operand after another.

use super::matmul::matmul;
use super::{Call, Lowered, MANY, Operator};
use crate::cpu::walk::reorder;
use crate::error::{Result, ensure, invalid};
use crate::graph::Attribute;
use crate::kernels::copy::Window;
use crate::program::{Program, Value};
use std::collections::BTreeMap;

pub(super) const OPERATORS: &[Operator] =
    &[Operator::new("Einsum", 1..=MANY, &["equation"], einsum)];

/// A letter's code. The axes of an ellipsis count down from -1, from its end.
type Label = i32;

/// The label of each axis of each input, and of the output.
pub(crate) struct Equation {
    pub(crate) inputs: Vec<Vec<Label>>,
    pub(crate) output: Vec<Label>,
}

impl Equation {
    pub(crate) fn parse(attribute: Option<&Attribute>, ranks: &[usize]) -> Result<Self> {
        let Some(Attribute::Text(text)) = attribute else {
            return Err(invalid!("attribute `equation` is missing"));
        };
        let compact = text.replace(' ', "");
        let equation = Self::read(&compact, ranks);
        equation
            .ok_or_else(|| invalid!("the equation `{text}` does not fit inputs of {ranks:?} axes"))
    }

    fn read(text: &str, ranks: &[usize]) -> Option<Self> {
        let (left, right) = text
            .split_once("->")
            .map_or((text, None), |(a, b)| (a, Some(b)));
        let terms = Vec::from_iter(left.split(','));
        let input = |(term, &rank): (&&str, &usize)| {
            let unnamed = rank.saturating_sub(term.replace("...", "").len());
            labels(term, unnamed).filter(|labels| labels.len() == rank)
        };
        let inputs: Vec<_> = terms.iter().zip(ranks).map(input).collect::<Option<_>>()?;
        let mut all = inputs.concat();
        all.sort_unstable();
        let output = match right {
            Some(term) => labels(term, all.first().map_or(0, |&least| -least.min(0)) as usize)?,
            None => {
                let runs = all.chunk_by(|a, b| a == b);
                Vec::from_iter(
                    runs.filter(|run| run[0] < 0 || run.len() == 1)
                        .map(|run| run[0]),
                )
            }
        };
        let is_sound =
            |(at, label): (usize, &Label)| all.contains(label) && !output[..at].contains(label);
        let fits = terms.len() == ranks.len() && output.iter().enumerate().all(is_sound);
        fits.then_some(Self { inputs, output })
    }
}

/// The labels of one term, whose ellipsis, if it has one, stands for `unnamed` axes.
fn labels(term: &str, unnamed: usize) -> Option<Vec<Label>> {
    let letters = |text: &str| {
        let code = |letter: u8| letter.is_ascii_alphabetic().then_some(letter.into());
        text.bytes().map(code).collect::<Option<Vec<Label>>>()
    };
    let Some((before, after)) = term.split_once("...") else {
        return letters(term);
    };
    let between = Vec::from_iter(-(unnamed as Label)..0);
    Some([letters(before)?, between, letters(after)?].concat())
}

/// A tensor with a label of its own on each axis.
struct Operand {
    value: Value,
    labels: Vec<Label>,
}

fn einsum(program: &mut Program, call: &Call) -> Lowered {
    call.float_type()?;
    let values = (0..call.inputs.len()).map(|index| call.input(index));
    let values = values.collect::<Result<Vec<_>>>()?;
    let ranks = Vec::from_iter(values.iter().map(|value| value.rank()));
    let Equation { inputs, output } = Equation::parse(call.attribute("equation"), &ranks)?;
    let mut sizes = BTreeMap::new();
    for (labels, value) in inputs.iter().zip(&values) {
        for (&label, &size) in labels.iter().zip(&value.shape) {
            let known = sizes.entry(label).or_insert(1);
            ensure!(
                size == 1 || [1, size].contains(known),
                "axes of {known} and {size} have one label"
            );
            *known = if size == 1 { *known } else { size };
        }
    }

    let mut total = Operand::new(program, call, values[0], &inputs[0], &sizes)?;
    for index in 1..values.len() {
        let next = Operand::new(program, call, values[index], &inputs[index], &sizes)?;
        let later = [inputs[index + 1..].concat(), output.clone()].concat();
        total = total.times(program, call, next, &later)?;
    }
    let total = total.summed(program, |label| !output.contains(label));
    Ok(vec![total.in_order(&output)])
}

impl Operand {
    /// Takes the diagonal where a label repeats, and repeats an axis of 1 to its label's size.
    fn new(
        program: &mut Program,
        call: &Call,
        x: &Value,
        labels: &[Label],
        sizes: &BTreeMap<Label, usize>,
    ) -> Result<Self> {
        let shape = Vec::from_iter(labels.iter().map(|label| sizes[label]));
        call.checked_len(&shape)?;
        let mut value = x.with_buffer(program.expand(x.buffer, &reorder(&shape, &x.order)));
        value.shape = shape;
        let mut strides = BTreeMap::<Label, isize>::new();
        for (&label, stride) in labels.iter().zip(value.strides()) {
            *strides.entry(label).or_default() += stride;
        }
        if strides.len() == labels.len() {
            let labels = labels.to_vec();
            return Ok(Self { value, labels });
        }
        let window = Window {
            shape: strides.keys().map(|label| sizes[label]).collect(),
            strides: strides.values().copied().collect(),
            offset: 0,
        };
        let diagonal = program.extract(value.buffer, window);
        Ok(Self {
            value: program.value(diagonal, x.dtype),
            labels: strides.into_keys().collect(),
        })
    }

    fn chosen(&self, is_chosen: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(is_chosen).collect()
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        let axis = |label| self.labels.iter().position(|own| own == label);
        labels.iter().filter_map(axis).collect()
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        reorder(&self.value.shape, &self.axes(labels))
    }

    fn in_order(&self, labels: &[Label]) -> Value {
        self.value.transposed(&self.axes(labels))
    }

    fn summed(self, program: &mut Program, is_summed: impl Fn(&Label) -> bool) -> Self {
        let labels = self.chosen(|label| !is_summed(label));
        if labels == self.labels {
            return self;
        }
        let dense = program.dense(&self.value);
        let sums = program.sum_axes(dense, |axis| is_summed(&self.labels[axis]));
        let sums = program.reshape(sums, &self.sizes(&labels));
        let value = program.value(sums, self.value.dtype);
        Self { value, labels }
    }

    /// The product, summed over every label that is not among those needed `later`.
    fn times(
        self,
        program: &mut Program,
        call: &Call,
        other: Self,
        later: &[Label],
    ) -> Result<Self> {
        let left = self.summed(program, |it| {
            !later.contains(it) && !other.labels.contains(it)
        });
        let right = other.summed(program, |it| {
            !later.contains(it) && !left.labels.contains(it)
        });
        let batch = left.chosen(|it| right.labels.contains(it) && later.contains(it));
        let depth = left.chosen(|it| !later.contains(it));
        let rows = left.chosen(|it| !right.labels.contains(it));
        let columns = right.chosen(|it| !left.labels.contains(it));
        let shape = [left.sizes(&batch), left.sizes(&rows), right.sizes(&columns)].concat();
        call.checked_len(&shape)?;

        let mut matrices = |operand: &Self, groups: [&[Label]; 3]| {
            let sizes = groups.map(|group| operand.sizes(group).iter().product());
            let ordered = operand.in_order(&groups.concat());
            program.reshaped(&ordered, &sizes[usize::from(batch.is_empty())..])
        };
        let a = matrices(&left, [&batch, &rows, &depth]);
        let b = matrices(&right, [&batch, &depth, &columns]);
        let product = matmul(program, call, &a, &b)?;
        Ok(Self {
            value: program.reshaped(&product, &shape),
            labels: [batch, rows, columns].concat(),
        })
    }
}
