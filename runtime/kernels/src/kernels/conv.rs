//! Convolution as matrix products that read the image in place, channels last.
//!
//! Pixels near an edge see only part of the window. Each set of pixels that sees the same part is
//! a product of its own, so no time goes into multiplying the padding.

use super::gemm::Gemm;
use super::window::Slide;
use super::{pooled_conv, winograd};
use crate::cpu::gemm::{Matrices, Offsets, Part};
use crate::cpu::walk::strides_of;
use crate::cpu::winograd::Winograd;
use crate::program::{Backward, BufferId, Gradients, Program};
use crate::tensor::Lane;
use std::collections::BTreeMap;

/// The output positions along one axis whose sums have the same terms, because their windows
/// overlap the padding alike.
struct Class {
    /// The output positions.
    targets: Vec<usize>,
    /// For each of them, where its terms start in the left operand.
    origins: Vec<usize>,
    /// For each term, its distance from that origin.
    reaches: Vec<usize>,
    /// For each term, its position in the right operand.
    terms: Vec<usize>,
}

/// Groups the `targets` positions by which of the `terms` they have. `source` gives a term's
/// position in the left operand.
fn classify(
    targets: usize,
    terms: usize,
    source: impl Fn(usize, usize) -> Option<usize>,
) -> Vec<Class> {
    let mut classes: BTreeMap<Vec<usize>, Class> = BTreeMap::new();
    for target in 0..targets {
        let (present, sources): (Vec<_>, Vec<_>) = (0..terms)
            .filter_map(|term| Some((term, source(target, term)?)))
            .unzip();
        let origin = sources.iter().copied().min().unwrap_or(0);
        let class = classes.entry(present).or_insert_with_key(|present| Class {
            targets: Vec::new(),
            origins: Vec::new(),
            reaches: sources.iter().map(|source| source - origin).collect(),
            terms: present.clone(),
        });
        class.targets.push(target);
        class.origins.push(origin);
    }
    classes.into_values().collect()
}

/// Every choice of one class for each axis.
fn combinations(axes: &[Vec<Class>]) -> Vec<Vec<&Class>> {
    axes.iter().fold(vec![Vec::new()], |chosen, classes| {
        chosen
            .iter()
            .flat_map(|start| {
                classes
                    .iter()
                    .map(move |class| [start, &[class][..]].concat())
            })
            .collect()
    })
}

/// The offsets of the positions that `pick` takes from each axis's class.
fn spatial(classes: &[&Class], strides: &[isize], pick: impl Fn(&Class) -> &Vec<usize>) -> Offsets {
    let axes = classes.iter().zip(strides);
    Offsets::grid(
        axes.map(|(class, &stride)| {
            Offsets::new(pick(class).iter().map(|at| at * stride as usize))
        }),
    )
}

#[derive(Clone)]
pub struct Shapes {
    /// `[batch, pixels…, channels]`
    pub image: Vec<usize>,
    /// `[taps…, channels of a group, features]`
    pub filter: Vec<usize>,
    /// `[batch, pixels…, features]`
    pub result: Vec<usize>,
}

#[derive(Clone)]
pub struct Convolution {
    pub shapes: Shapes,
    pub slides: Vec<Slide>,
    pub groups: usize,
}

impl Convolution {
    pub fn emit(self, program: &mut Program, image: BufferId, filter: BufferId) -> BufferId {
        if let Some(loops) = self.winograd() {
            let rule = move |program: &mut Program, flow: &Backward| self.gradients(program, flow);
            return winograd::emit(program, loops, [image, filter], Box::new(rule));
        }
        let (shape, product) = (self.shapes.result.clone(), self.forward());
        let product = product.with_gradients(move |program, flow| self.gradients(program, flow));
        program.emit(product, &[image, filter], Lane::Float, &shape)
    }

    fn winograd(&self) -> Option<Winograd> {
        let sizes = self
            .shapes
            .filter
            .last_chunk()
            .filter(|_| self.groups == 1)?;
        winograd::loops_for(&self.slides, self.shapes.image[0], *sizes)
    }

    fn gradients(&self, program: &mut Program, flow: &Backward) -> Gradients {
        let (image, filter, gradient) = (flow.inputs[0], flow.inputs[1], flow.gradient());
        if self.groups == 1 && pooled_conv::pays(program, flow, &self.slides) {
            return pooled_conv::gradients(program, flow, &self.slides);
        }
        let of_filter = program.emit(
            self.filter_gradient(),
            &[image, gradient],
            Lane::Float,
            &self.shapes.filter,
        );
        let inputs = [gradient, filter];
        let faster = (self.winograd()).and_then(|it| winograd::image_gradient(program, it, inputs));
        let of_image = faster.unwrap_or_else(|| {
            program.emit(
                self.image_gradient(),
                &inputs,
                Lane::Float,
                &self.shapes.image,
            )
        });
        Ok(vec![Some(of_image), Some(of_filter)])
    }

    /// The transposed convolution, which makes an image out of `x` of the result's shape. It is the
    /// image's gradient, and its own gradients are the other two products.
    pub fn emit_transposed(self, program: &mut Program, x: BufferId, filter: BufferId) -> BufferId {
        let shape = self.shapes.image.clone();
        let product = self.image_gradient().with_gradients(move |program, flow| {
            let (x, filter, gradient) = (flow.inputs[0], flow.inputs[1], flow.gradient());
            let products = [
                (self.forward(), filter, &self.shapes.result),
                (self.filter_gradient(), x, &self.shapes.filter),
            ];
            let emitted = products.map(|(product, other, shape)| {
                Some(program.emit(product, &[gradient, other], Lane::Float, shape))
            });
            Ok(emitted.to_vec())
        });
        program.emit(product, &[x, filter], Lane::Float, &shape)
    }

    fn product(
        &self,
        classes: impl Fn(&Slide) -> Vec<Class>,
        part: impl Fn(&[&Class]) -> Part,
    ) -> Gemm {
        let axes: Vec<_> = self.slides.iter().map(classes).collect();
        Gemm::new(
            combinations(&axes)
                .iter()
                .map(|classes| part(classes))
                .collect(),
        )
    }

    /// A channels-last tensor with a row for each picked pixel of each sample, and a matrix for
    /// each group.
    fn pixels(
        &self,
        shape: &[usize],
        classes: &[&Class],
        pick: impl Fn(&Class) -> &Vec<usize>,
    ) -> Matrices {
        let (strides, width) = (strides_of(shape), shape[shape.len() - 1] / self.groups);
        let samples = Offsets::strided(shape[0], strides[0] as usize);
        Matrices {
            batches: Offsets::strided(self.groups, width),
            rows: Offsets::grid([samples, spatial(classes, &strides[1..], pick)]),
            columns: Offsets::strided(width, 1),
        }
    }

    /// [`pixels`](Self::pixels) in which a row spans the channels of several pixels.
    fn patches(
        &self,
        shape: &[usize],
        classes: &[&Class],
        rows: impl Fn(&Class) -> &Vec<usize>,
        columns: impl Fn(&Class) -> &Vec<usize>,
    ) -> Matrices {
        let pixels = self.pixels(shape, classes, rows);
        let columns = Offsets::grid([
            spatial(classes, &strides_of(shape)[1..], columns),
            pixels.columns,
        ]);
        Matrices { columns, ..pixels }
    }

    /// The picked taps of the filter: channels by features for each, or their transposes.
    fn taps(
        &self,
        classes: &[&Class],
        pick: impl Fn(&Class) -> &Vec<usize>,
        transposed: bool,
    ) -> Matrices {
        let &[.., channels, features] = &self.shapes.filter[..] else {
            unreachable!("a filter has three axes")
        };
        let (channels, width) = (Offsets::strided(channels, features), features / self.groups);
        let features = Offsets::strided(width, 1);
        let (rows, columns) = if transposed {
            (features, channels)
        } else {
            (channels, features)
        };
        let rows = Offsets::grid([
            spatial(classes, &strides_of(&self.shapes.filter), pick),
            rows,
        ]);
        Matrices {
            batches: Offsets::strided(self.groups, width),
            rows,
            columns,
        }
    }

    fn forward(&self) -> Gemm {
        self.product(
            |slide| {
                classify(slide.output, slide.kernel, |output, tap| {
                    slide.source(output, tap)
                })
            },
            |classes| Part {
                a: self.patches(
                    &self.shapes.image,
                    classes,
                    |class| &class.origins,
                    |class| &class.reaches,
                ),
                b: self.taps(classes, |class| &class.terms, false),
                c: self.pixels(&self.shapes.result, classes, |class| &class.targets),
            },
        )
    }

    fn image_gradient(&self) -> Gemm {
        self.product(
            |slide| {
                classify(slide.input, slide.kernel, |input, tap| {
                    slide.reader(input, tap)
                })
            },
            |classes| Part {
                a: self.patches(
                    &self.shapes.result,
                    classes,
                    |class| &class.origins,
                    |class| &class.reaches,
                ),
                b: self.taps(classes, |class| &class.terms, true),
                c: self.pixels(&self.shapes.image, classes, |class| &class.targets),
            },
        )
    }

    fn filter_gradient(&self) -> Gemm {
        self.product(
            |slide| {
                classify(slide.kernel, slide.output, |tap, output| {
                    slide.source(output, tap)
                })
            },
            |classes| Part {
                a: self
                    .patches(
                        &self.shapes.image,
                        classes,
                        |class| &class.reaches,
                        |class| &class.origins,
                    )
                    .transposed(),
                b: self.pixels(&self.shapes.result, classes, |class| &class.terms),
                c: self.taps(classes, |class| &class.targets, false),
            },
        )
    }
}
