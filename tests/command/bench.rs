//! What `bench` reports agrees with the work that it did. How fast that was is not tested.

use super::Place;

/// The operations or bytes that a rate and a time stand for.
fn amount(arguments: &str, rate: &str, time: &str) -> f64 {
    let summary = Place::new().run(arguments).pop().unwrap();
    (summary[rate].as_f64().unwrap() * summary[time].as_f64().unwrap() * 1e6).round()
}

#[test]
fn rates_count_the_work() {
    assert_eq!(amount("bench gemm --shape 5,6,7", "gflops", "median_ms"), 420.0);
    let (first, second) = (2.0 * 14.0 * 14.0 * 16.0 * 9.0, 2.0 * 7.0 * 7.0 * 32.0 * 144.0);
    let conv = amount("bench conv --model fashion --batch 2 --ranks 2", "gflops", "median_ms");
    assert_eq!(conv, 2.0 * (2.0 * first + 3.0 * second));
    let all_reduce = "bench all-reduce --bytes 1200 --ranks 3";
    assert_eq!(amount(all_reduce, "bus_gb_per_s", "median_ms"), 1600.0);
    assert_eq!(amount(all_reduce, "ordinary_bus_gb_per_s", "ordinary_median_ms"), 1600.0);
}

#[test]
fn impossible_sizes_are_refused() {
    let place = Place::new();
    place.refuses("bench gemm --shape 1,2", &["3 numbers"]);
    place.refuses("bench gemm --shape 0,2,2", &["at least 1"]);
    place.refuses("bench gemm --shape 9000000,9000000,9000000", &["of memory"]);
    place.refuses("bench conv --model small.toml", &["no conv2d layer"]);
    place.refuses("bench all-reduce --bytes 5", &["multiple of 4"]);
    place.fails("bench all-reduce --bytes 400000000000000 --ranks 2", 2, &["of memory"]);
}
