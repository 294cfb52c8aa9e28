//! The three transforms of F(4, 3), along one axis.
//!
//! They evaluate and interpolate polynomials at 0, ±A, ±B and infinity. These points give less
//! error than the usual ±1 and ±2, and their powers are exact in `f32`.

use crate::vector::Vector;

const A: f32 = 0.625;
const B: f32 = 1.5;

/// Six points from three taps.
#[inline(always)]
pub(super) unsafe fn of_filter<V: Vector>([first, middle, last]: [V; 3]) -> [V; 6] {
    // SAFETY: the CPU has `V`.
    unsafe {
        let mut points = [first.times(V::splat(1.0 / (A * A * B * B))); 6];
        for (at, own, other) in [(1, A, B), (3, B, A)] {
            let even = first.add_product(V::splat(own * own), last);
            // The inverse of the product of this point's distances to the others.
            let scale = V::splat(1.0 / (2.0 * own * own * (own * own - other * other)));
            points[at] = even.add_product(V::splat(own), middle).times(scale);
            points[at + 1] = even.add_product(V::splat(-own), middle).times(scale);
        }
        points[5] = last;
        points
    }
}

/// Six points from six pixels.
#[inline(always)]
pub(super) unsafe fn of_image<V: Vector>(x: [V; 6]) -> [V; 6] {
    // SAFETY: the CPU has `V`.
    unsafe {
        let (square_a, square_b) = (V::splat(-A * A), V::splat(-B * B));
        let (even_a, odd_a) = (
            x[4].add_product(square_b, x[2]),
            x[3].add_product(square_b, x[1]),
        );
        let (even_b, odd_b) = (
            x[4].add_product(square_a, x[2]),
            x[3].add_product(square_a, x[1]),
        );
        [
            even_a.add_product(square_a, x[2].add_product(square_b, x[0])),
            even_a.add_product(V::splat(A), odd_a),
            even_a.add_product(V::splat(-A), odd_a),
            even_b.add_product(V::splat(B), odd_b),
            even_b.add_product(V::splat(-B), odd_b),
            x[5].add_product(square_b, x[3])
                .add_product(square_a, odd_a),
        ]
    }
}

/// Four results from six points.
#[inline(always)]
pub(super) unsafe fn to_result<V: Vector>(y: [V; 6]) -> [V; 4] {
    // SAFETY: the CPU has `V`.
    unsafe {
        let (even_a, odd_a) = (y[1].plus(y[2]), y[1].minus(y[2]));
        let (even_b, odd_b) = (y[3].plus(y[4]), y[3].minus(y[4]));
        [
            y[0].plus(even_a).plus(even_b),
            odd_a.times(V::splat(A)).add_product(V::splat(B), odd_b),
            (even_a.times(V::splat(A * A))).add_product(V::splat(B * B), even_b),
            (y[5].add_product(V::splat(A * A * A), odd_a)).add_product(V::splat(B * B * B), odd_b),
        ]
    }
}

/// Transforms a square along both axes: down each column, and then along each row. Its elements
/// come from `$load`, and go to `$store`.
macro_rules! along_both_axes {
    (
        $transform:path, $from:literal => $to:literal,
        |$row:ident, $column:ident| $load:expr, |$value:ident| $store:expr
    ) => {{
        let mut halfway = [[V::splat(0.0); $from]; $to];
        for $column in 0..$from {
            let mut line = [V::splat(0.0); $from];
            for $row in 0..$from {
                line[$row] = $load;
            }
            let line = $transform(line);
            for row in 0..$to {
                halfway[row][$column] = line[row];
            }
        }
        for $row in 0..$to {
            let line = $transform(halfway[$row]);
            for $column in 0..$to {
                let $value = line[$column];
                $store;
            }
        }
    }};
}
pub(super) use along_both_axes;
