//! What no session can show: that threads write different elements, and that the path for a CPU
//! with bf16 is right on a machine without it.

use super::layout::outputs_are_disjoint;
use super::{Matrices, Offsets, Part, Partition, Product, Reading};
use crate::finish::{Action, Finish, Operand, Operands};
use crate::isa::Isa;
use crate::math::round_bf16;
use crate::threads::Pool;

/// A part whose output has a row of `columns` at each sum of one of `batches` and one of `rows`.
fn part(batches: &[usize], rows: &[usize], columns: usize) -> Part {
    let c = Matrices {
        batches: Offsets::new(batches.iter().copied()),
        rows: Offsets::new(rows.iter().copied()),
        columns: Offsets::strided(columns, 1),
    };
    let one_term = Offsets::strided(1, 1);
    Part {
        a: Matrices {
            columns: one_term.clone(),
            ..c.clone()
        },
        b: Matrices {
            rows: one_term,
            ..c.clone()
        },
        c,
    }
}

#[test]
fn rows_may_touch_but_not_overlap() {
    for columns in [1, 3, 63, 64, 65, 130] {
        for first in [0, 1, 63, 64] {
            for second in 0..260usize {
                let arrangements = [
                    vec![part(&[0], &[first, second], columns)],
                    vec![part(&[first, second], &[0], columns)],
                    vec![
                        part(&[0], &[first], columns),
                        part(&[second], &[0], columns),
                    ],
                ];
                for parts in arrangements {
                    let are_apart = second.abs_diff(first) >= columns;
                    assert_eq!(
                        outputs_are_disjoint(&parts),
                        are_apart,
                        "{columns} columns at {first} and {second}"
                    );
                }
            }
        }
    }
}

#[test]
#[should_panic(expected = "no element twice")]
fn a_product_refuses_outputs_that_overlap() {
    Product::new(vec![part(&[0], &[0, 8], 4), part(&[0], &[5], 4)]);
}

#[test]
fn a_partition_covers_each_element_once() {
    for (rows, columns) in [
        (1, 300_000),
        (7, 50_001),
        (5000, 4099),
        (300_000, 1),
        (700, 700),
        (49, 200_000),
    ] {
        let part = part(
            &[0],
            &Vec::from_iter((0..rows).map(|row| row * columns)),
            columns,
        );
        for case in 0..32 {
            let reading = Reading {
                panel_width: [16, 64][case % 2],
                is_packed: case & 2 != 0,
                is_sparse: case & 4 != 0,
            };
            let partition = Partition::new(&part, [1, 2, 3, 16][case / 8], reading);
            let rectangles =
                Vec::from_iter((0..partition.count()).map(|index| partition.get(index)));
            for (index, own) in rectangles.iter().enumerate() {
                assert!(
                    own[0].end <= rows && own[1].end <= columns,
                    "{rectangles:?}"
                );
                for later in &rectangles[index + 1..] {
                    assert!(
                        own[0].end <= later[0].start || own[1].end <= later[1].start,
                        "{rectangles:?}"
                    );
                }
            }
            let areas = rectangles
                .iter()
                .map(|[rows, columns]| rows.len() * columns.len());
            assert_eq!(areas.sum::<usize>(), rows * columns, "{rectangles:?}");
        }
    }
}

struct Scale(f32);

impl Operands for Scale {
    fn values(&self, _: usize) -> &[f32] {
        std::slice::from_ref(&self.0)
    }
}

/// bf16 values of either sign, whose exponents spread `range` down from `largest`.
fn bf16_values(len: usize, seed: u32, [largest, range]: [u32; 2]) -> Vec<f32> {
    let mixed = |at: u32| {
        (at ^ seed)
            .wrapping_mul(0x9e37_79b9)
            .rotate_left(13)
            .wrapping_mul(0x85eb_ca6b)
    };
    let value = |random: u32| random & 0x807f_ffff | (largest - random % range) << 23;
    Vec::from_iter((0..len as u32).map(|at| round_bf16(f32::from_bits(value(mixed(at))))))
}

#[test]
fn pairs_of_bf16_give_the_bits_of_single_terms() {
    let matrix = |rows, columns, is_transposed| {
        let [down, across] = if is_transposed {
            [1, rows]
        } else {
            [columns, 1]
        };
        Matrices {
            batches: Offsets::strided(1, 0),
            rows: Offsets::strided(rows, down),
            columns: Offsets::strided(columns, across),
        }
    };
    let (pool, mut sets) = (Pool::new(2).unwrap(), Isa::available());
    sets.push(Isa::MODELLED_BF16);
    // The second kind lies around 2⁻⁵⁶, where sums come closest to being denormal.
    for exponents in [[130, 9], [73, 5]] {
        for [rows, depth, columns] in [
            [1, 1, 1],
            [5, 0, 3],
            [7, 65, 17],
            [50, 33, 140],
            [9, 1301, 20],
        ] {
            let (a, b) = (
                bf16_values(rows * depth, 1, exponents),
                bf16_values(depth * columns, 2, exponents),
            );
            for form in 0..8 {
                let part = Part {
                    a: matrix(rows, depth, form & 1 != 0),
                    b: matrix(depth, columns, form & 2 != 0),
                    c: matrix(rows, columns, false),
                };
                let mut product = Product::new(vec![part.clone()]);
                product.is_bf16 = true;
                let is_scaled = form & 4 != 0 && product.can_prepare(0, Operand::Scalar);
                let scale = Scale(if is_scaled { 2.0 } else { 1.0 });
                if is_scaled {
                    let (action, operand) = (Action::Multiply, Operand::Scalar);
                    product.prepare_with(
                        0,
                        Finish {
                            action,
                            operand,
                            input: 0,
                        },
                    );
                }
                let want = (0..rows * columns).map(|at| {
                    let (row, column) = (part.a.rows[at / columns], part.b.columns[at % columns]);
                    let terms = part.a.columns.iter().zip(part.b.rows.iter());
                    let add = |sum, (i, j)| {
                        (a[(row + i) as usize] * scale.0).mul_add(b[(column + j) as usize], sum)
                    };
                    (terms.fold(0f32, add) + 0.0).to_bits()
                });
                let want = Vec::from_iter(want);
                for &isa in &sets {
                    let mut got = vec![f32::NAN; rows * columns];
                    product.run(isa, &pool, [&a, &b], &scale, &mut got);
                    assert!(
                        got.iter().map(|it| it.to_bits()).eq(want.iter().copied()),
                        "{isa} {depth} {form}"
                    );
                }
            }
        }
    }
}
