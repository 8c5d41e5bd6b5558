//! `doctor` on the CPU. `test_cuda_doctor.py` has it on GPUs, and failing.

use super::{Place, column};

#[test]
fn the_cpu_is_listed_and_checked() {
    let place = Place::new();
    let events = place.run("doctor --device cpu --threads 2");
    assert_eq!(events[0]["kernels"], gradwire::Cpu::new(1).unwrap().instruction_set().to_string());
    let checked = column(&events, "check", "cases");
    assert!(checked.len() == 2 && checked.iter().all(|&cases| cases > 100.0), "{events:?}");
    assert_eq!(column(&events, "summary", "cases"), [checked[0] + checked[1]]);
    let [text, _] = place.text("doctor --device cpu --only worked");
    assert!(text.contains("cpu f32: 11 of 11 right") && text.ends_with("passed.\n"), "{text}");
    let [text, _] = place.text("doctor --device cpu --only worked --dtype bf16");
    assert!(text.contains("cpu bf16: ") && !text.contains("cpu f32"), "{text}");
}

#[test]
fn each_link_and_collective_is_checked_too() {
    let events = Place::new().run("doctor --device cpu --only f32/worked --ranks 3");
    assert_eq!(column(&events, "links", "links"), [6.0]);
    assert!(events.iter().any(|event| event["transport"] == "shm"), "{events:?}");
    // Each link, six collectives in three types, and three algorithms back to back.
    assert_eq!(column(&events, "check", "cases"), [6.0 + 18.0 + 3.0, 11.0]);
}

#[test]
fn checking_nothing_is_not_a_pass() {
    let place = Place::new();
    place.fails("doctor --device cpu --only gemn", 2, &["no case here starts with \"gemn\""]);
    place.fails("doctor --device cpu --only gemn --ranks 2", 2, &["no case here"]);
    place.fails("doctor --device cpu --dtype bf16 --only f32/", 2, &["no case here"]);
    place.fails("doctor --device cpu --ranks 2 --transport peer", 2, &["peer"]);
    place.fails("doctor --device cuda:99", 2, &[]);
}
