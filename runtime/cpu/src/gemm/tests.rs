//! What the threads of a product rely on: no two of them write the same element.

use super::layout::outputs_are_disjoint;
use super::{Matrices, Offsets, Part, Partition, Product};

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
    ] {
        let part = part(
            &[0],
            &Vec::from_iter((0..rows).map(|row| row * columns)),
            columns,
        );
        for (threads, width, is_sparse) in [
            (1, 16, false),
            (2, 64, false),
            (3, 16, true),
            (16, 64, false),
        ] {
            let partition = Partition::new(&part, threads, width, is_sparse);
            let rectangles = Vec::from_iter((0..partition.count).map(|index| partition.get(index)));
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
