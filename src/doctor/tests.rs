//! The checks can fail: each fault here is planted in a back end that is otherwise right.

use super::job::{Call, Tensor};
use super::memory::{Block, Room};
use super::*;
use crate::tensor::DType;

type Fault = fn(&mut Cpu<'static>, &Call, &[Block], &mut [Block], Room) -> Result<()>;

struct Faulty(Cpu<'static>, Fault);

impl Machine for Faulty {
    fn run(&mut self, call: &Call, from: &[Block], to: &mut [Block], room: Room) -> Result<()> {
        self.1(&mut self.0, call, from, to, room)
    }
}

fn subject(arithmetic: &str, fault: Fault) -> Subject {
    Subject {
        machine: Box::new(Faulty(Cpu::new(1).unwrap(), fault)),
        arithmetic: Arithmetic::named(arithmetic).unwrap(),
        ..Subject::cpu(Cpu::new(1).unwrap()).unwrap()
    }
}

/// Every small case whose name starts so must fail, with these words.
#[track_caller]
fn assert_caught(mut subject: Subject, start: &str, words: &str) {
    let mut cases = subject.cases();
    cases.retain(|case| case.name.starts_with(start) && !case.large);
    assert!(!cases.is_empty(), "no case starts with {start:?}");
    for case in cases {
        let error = subject.check(&case).expect_err(&case.name).to_string();
        assert!(error.starts_with(&case.name) && error.contains(words), "{error}");
    }
}

#[test]
fn a_result_that_is_a_thousandth_off_is_caught_in_every_operation() {
    let fault: Fault = |cpu, call, inputs, outputs, room| {
        cpu.run(call, inputs, outputs, room)?;
        outputs[0].get_mut::<f32>().iter_mut().for_each(|value| *value *= 1.001);
        Ok(())
    };
    for start in [
        "gemm/tiles",
        "conv/tiles",
        "linear/tiles",
        "activation/",
        "loss/MSE, 37",
        "update/",
        "linear_update/",
    ] {
        assert_caught(subject("f32", fault), start, "elements are wrong");
    }
}

#[test]
fn a_result_that_is_a_ten_thousandth_off_is_caught_in_each_call_of_the_layers() {
    let fault: Fault = |cpu, call, inputs, outputs, room| {
        cpu.run(call, inputs, outputs, room)?;
        match outputs[0].dtype {
            DType::F64 => outputs[0].get_mut::<f64>()[1..].iter_mut().for_each(|it| *it *= 1.0001),
            _ => outputs[0].get_mut::<f32>().iter_mut().for_each(|it| *it *= 1.0001),
        }
        Ok(())
    };
    let mut subject = subject("f32", fault);
    let starts = [
        "batch_norm/moments of 2300",
        "batch_norm/passes over 2300",
        "batch_norm/300",
        "add/Some(Relu)",
    ];
    let is_chosen = |case: &Case| {
        starts.iter().any(|start| case.name.starts_with(start)) || case.name.ends_with("8, 11]")
    };
    let cases: Vec<_> =
        subject.cases().into_iter().filter(|it| is_chosen(it) && !it.large).collect();
    let mut calls = std::collections::BTreeSet::new();
    for case in cases {
        let mut maker = Maker::new(&case.name, subject.arithmetic, false, &mut subject.reference);
        for job in (case.make)(&mut maker).unwrap() {
            if !job.outputs[0].values.is_empty() {
                let error = case.trial.run(&mut *subject.machine, &job).expect_err(&case.name);
                assert!(error.to_string().contains("elements are wrong"), "{error}");
                calls.insert(job.call.name());
            }
        }
    }
    assert_eq!(calls.len(), 11, "{calls:?}");
}

#[test]
fn one_lost_term_of_a_long_sum_is_caught() {
    let fault: Fault = |cpu, call, inputs, outputs, room| {
        let mut inputs = inputs.to_vec();
        *inputs[0].get_mut::<f32>().iter_mut().rfind(|a| a.abs() > 0.0).unwrap() = 0.0;
        cpu.run(call, &inputs, outputs, room)
    };
    assert_caught(subject("f32", fault), "gemm/split", "elements are wrong");
}

#[test]
fn an_element_that_is_not_written_is_caught() {
    let fault: Fault = |cpu, call, inputs, outputs, room| {
        let before = outputs[0].get::<f32>()[0];
        cpu.run(call, inputs, outputs, room)?;
        outputs[0].get_mut()[0] = before;
        Ok(())
    };
    assert_caught(subject("f32", fault), "conv/tiles", "y[0] is NaN");
}

#[test]
fn a_write_on_either_side_is_caught() {
    let after: Fault = |cpu, call, inputs, outputs, room| {
        let end = outputs[0].span.end;
        outputs[0].allocation_mut()[end] = 0;
        cpu.run(call, inputs, outputs, room)
    };
    let before: Fault = |cpu, call, inputs, outputs, room| {
        let start = outputs[0].span.start;
        outputs[0].allocation_mut()[start - 1] = 0;
        cpu.run(call, inputs, outputs, room)
    };
    assert_caught(subject("f32", after), "gemm/tiles", "outside its");
    assert_caught(subject("f32", before), "gemm/tiles", "wrote C[-1]");
}

#[test]
fn a_last_bit_that_changes_between_runs_is_caught() {
    let fault: Fault = |cpu, call, inputs, outputs, room| {
        cpu.run(call, inputs, outputs, room)?;
        outputs[0].get_mut::<u32>()[0] ^= u32::from(room == Room::Tight);
        Ok(())
    };
    assert_caught(subject("f32", fault), "gemm/tiles", "differs between runs");
}

#[test]
fn a_fault_at_one_unaligned_operand_is_caught() {
    let fault: Fault = |cpu, call, inputs, outputs, room| match inputs[1].span.start % 8 {
        0 => cpu.run(call, inputs, outputs, room),
        _ => Ok(()),
    };
    assert_caught(subject("f32", fault), "unaligned/gemm", "with B unaligned");
}

#[test]
fn a_dx_from_the_new_weights_is_caught() {
    let fault: Fault = |cpu, call, inputs, outputs, room| {
        cpu.run(call, inputs, outputs, room)?;
        let mut again = outputs.to_vec();
        cpu.run(call, inputs, &mut again, room)?;
        outputs[4] = again.remove(4);
        Ok(())
    };
    assert_caught(subject("f32", fault), "linear_update/tiles", "dx[");
}

#[test]
fn a_last_bit_that_differs_between_replicas_is_caught() {
    let by_alignment: Fault = |cpu, call, inputs, outputs, room| {
        cpu.run(call, inputs, outputs, room)?;
        outputs[0].get_mut::<u32>()[0] ^= u32::from(inputs[1].span.start % 8 != 0);
        Ok(())
    };
    let by_dx: Fault = |cpu, call, inputs, outputs, room| {
        cpu.run(call, inputs, outputs, room)?;
        outputs[2].get_mut::<u32>()[0] ^= u32::from(outputs[4].span.is_empty());
        Ok(())
    };
    assert_caught(subject("f32", by_alignment), "replicas/", "weight differs with x unaligned");
    assert_caught(subject("f32", by_dx), "replicas/", "bias differs with other rows of dx");
}

#[test]
fn a_missing_refusal_is_caught() {
    assert_caught(subject("f32", |_, _, _, _, _| Ok(())), "refusal/", "was not refused");
}

/// Runs in `f32` on inputs that have been changed.
fn run_on(
    change: fn(f32) -> f32,
    cpu: &mut Cpu<'static>,
    call: &Call,
    inputs: &[Block],
    outputs: &mut [Block],
) -> Result<()> {
    let changed = |block: &Block| {
        Block::new(&Tensor::new("", DType::F32, block.values()).map(change), 0, Room::Tight)
    };
    cpu.run(call, &inputs.iter().map(changed).collect::<Vec<_>>(), outputs, Room::Guarded)
}

#[test]
fn tf32_must_round_and_f32_must_not() {
    let rounds: Fault = |cpu, call, inputs, outputs, _| {
        run_on(|x| Arithmetic::named("tf32").unwrap().factor(x), cpu, call, inputs, outputs)
    };
    let truncates: Fault = |cpu, call, inputs, outputs, _| {
        run_on(|x| f32::from_bits(x.to_bits() >> 13 << 13), cpu, call, inputs, outputs)
    };
    let mut right = subject("tf32", rounds);
    for case in right.cases().iter().filter(|case| case.name.starts_with("gemm/tiles")) {
        right.check(case).unwrap();
    }
    assert_caught(subject("tf32", truncates), "gemm/tiles", "elements are wrong");
    assert_caught(subject("tf32", Cpu::run), "gemm/tiles", "elements are wrong");
    assert_caught(subject("f32", rounds), "gemm/tiles", "elements are wrong");
}

#[test]
fn tf32_ties_go_away_from_zero() {
    let (tf32, half_unit) = (Arithmetic::named("tf32").unwrap(), 0.5_f32.powi(11));
    assert_eq!(tf32.factor(-1.0 - half_unit), -1.0 - 2.0 * half_unit);
    assert_eq!(tf32.factor((1.0 + half_unit).next_down()), 1.0);
}

/// The bounds must hold on hardware that no test here has. This adder is worse than a tensor core:
/// it keeps no extra bit, and cuts each term down to the running sum's last place, always one way.
#[test]
fn sums_that_truncate_at_every_term_pass() {
    let truncates: Fault = |_, call, inputs, outputs, _| {
        let (Call::Gemm(op), [a, b], [c]) = (call, inputs, outputs) else { unreachable!() };
        let rows = [a, b].map(|matrix| matrix.get::<f32>().chunks(op.k).collect::<Vec<_>>());
        for (at, c) in c.get_mut::<f32>().iter_mut().enumerate() {
            *c = rows[0][at / op.n].iter().zip(rows[1][at % op.n]).fold(0.0, |sum, (&a, &b)| {
                let exact = f64::from(sum) + f64::from(a) * f64::from(b);
                let near = exact as f32;
                if f64::from(near) > exact { near.next_down() } else { near }
            });
        }
        Ok(())
    };
    for k in [1, 8, 100, 2048] {
        let op = crate::ops::Gemm::builder(64, 64, k).transpose_b(true).build().unwrap();
        let case = list::case("gemm", move |maker| maker.gemm(op));
        let share = subject("f32", truncates).check(&case).unwrap();
        assert!(share > 0.01, "at k = {k} the bound is needlessly wide: {share}");
    }
}

#[test]
fn names_are_distinct() {
    let mut names: Vec<_> = list::cases().into_iter().map(|case| case.name).collect();
    names.sort();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}
