//! What `bench` reports agrees with the work that it did. How fast that was is not tested.

use super::{Place, column};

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
    assert_eq!(
        amount("bench gemm --shape 5,6,7 --device cpu --dtype bf16", "gflops", "median_ms"),
        420.0
    );
    let narrow = "bench conv --model fashion --batch 2 --device cpu --dtype bf16";
    assert_eq!(amount(narrow, "gflops", "median_ms"), conv);
    let whole = "bench conv --model fashion --batch 2 --input-gradient";
    assert_eq!(amount(whole, "gflops", "median_ms"), 2.0 * 3.0 * (first + second));
    let all_reduce = "bench all-reduce --bytes 1200 --ranks 3";
    assert_eq!(amount(all_reduce, "bus_gb_per_s", "median_ms"), 1600.0);
    assert_eq!(amount(all_reduce, "ordinary_bus_gb_per_s", "ordinary_median_ms"), 1600.0);
}

#[test]
fn a_sweep_times_each_size_by_each_algorithm() {
    let (place, sweep) = (Place::new(), "bench all-reduce --ranks 3 --runs 3");
    let events = place.run(&format!("{sweep} --dtype bf16 --min-bytes 1K --max-bytes 20k"));
    let (summary, rows) = events.split_last().unwrap();
    let sizes = [1024.0, 4096.0, 16384.0].map(|bytes| [bytes; 4]);
    assert_eq!(column(rows, "all_reduce", "bytes"), sizes.as_flattened());
    for (row, algorithm) in rows.iter().zip(["auto", "ring", "tree", "one-shot"].repeat(3)) {
        let [ms, bus, bytes] =
            ["median_ms", "bus_gb_per_s", "bytes"].map(|field| row[field].as_f64().unwrap());
        assert_eq!((bus * ms * 1e6 * 3.0 / 4.0).round(), bytes);
        assert!(row["algorithm"] == algorithm && row["wrong"] == 0, "{row}");
    }
    let best = column(&rows[8..], "all_reduce", "median_ms").into_iter().reduce(f64::min);
    assert_eq!(summary["median_ms"].as_f64(), best);
    assert!(summary["dtype"] == "bf16" && summary["transport"] == "shm", "{summary}");

    let [text, _] = place.text(&format!("{sweep} --algorithm tree --max-bytes 32"));
    let rows = text.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|line| line.split_whitespace().collect()).collect();
    assert!(text.contains("busbw") && rows.len() == 2 && rows[1].len() == 12, "{text}");
    assert_eq!(rows[1][..4], ["32", "8", "f32", "tree"]);
}

#[test]
fn impossible_sizes_are_refused() {
    let place = Place::new();
    place.refuses("bench gemm --shape 1,2", &["3 numbers"]);
    place.refuses("bench gemm --shape 0,2,2", &["at least 1"]);
    place.refuses("bench gemm --shape 9000000,9000000,9000000", &["of memory"]);
    place.refuses("bench conv --model small.toml", &["no conv2d layer"]);
    place.refuses("bench all-reduce --bytes 5", &["multiple of 4"]);
    place.refuses("bench all-reduce --bytes 1.5M", &["K, M or G"]);
    place.refuses("bench all-reduce --bytes 99999999999G", &["K, M or G"]);
    place.refuses("bench all-reduce --min-bytes 0", &["--min-bytes", "above 0"]);
    place.refuses("bench all-reduce --max-bytes 4", &["at least --min-bytes"]);
    place.refuses("bench all-reduce --bytes 8 --max-bytes 8", &["cannot be used with"]);
    place.refuses("bench all-reduce --runs 0", &["--runs"]);
    place.fails("bench all-reduce", 2, &["--ranks 2"]);
    place.fails("bench all-reduce --bytes 400000000000000 --ranks 2", 2, &["of memory"]);
}
