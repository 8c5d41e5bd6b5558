//! The list of cases on each back end. The GPU's tests need a GPU, or `scripts/simulate`.

use gradwire::doctor::Subject;
use gradwire::{Cpu, InstructionSet};

/// Runs the small cases or the large ones, and reports every failure.
fn assert_passes(mut subject: Subject, large: bool) {
    let mut cases = subject.cases();
    cases.retain(|case| case.is_large() == large);
    assert!(!cases.is_empty());
    let failures = cases.iter().filter_map(|case| subject.check(case).err());
    let failures: Vec<_> = failures.map(|error| error.to_string()).collect();
    assert!(failures.is_empty(), "{subject:?} failed:\n{}", failures.join("\n"));
}

fn on_the_cpu(large: bool) {
    let sets = [InstructionSet::Portable, InstructionSet::Avx2, InstructionSet::Avx512];
    for set in sets.into_iter().filter(|&set| set <= InstructionSet::native()) {
        for subject in [Subject::cpu, Subject::cpu_bf16] {
            assert_passes(subject(Cpu::with_instruction_set(3, set).unwrap()).unwrap(), large);
        }
    }
}

#[test]
fn small_cases_pass_on_the_cpu() {
    on_the_cpu(false);
}

#[test]
#[ignore = "the sizes of real models"]
fn large_cases_pass_on_the_cpu() {
    on_the_cpu(true);
}

#[cfg(feature = "cuda")]
mod gpu {
    use gradwire::cuda::{Device, Gpu, Targets};
    use gradwire::ops::{BatchNorm, Conv2d, Gemm, Loss, Objective, Parameters, Pool2d};
    use gradwire::tensor::f16;
    use gradwire::{ErrorKind, Result};

    use super::{Cpu, Subject, assert_passes};

    /// A type that the GPU lacks must be refused instead.
    fn on_the_gpu(arithmetic: &str, large: bool) {
        let device = Device::open(0).unwrap();
        let subject = Subject::gpu(&device, arithmetic, Cpu::new(2).unwrap());
        if device.capability() < (8, 0) && ["tf32", "bf16"].contains(&arithmetic) {
            assert_eq!(subject.unwrap_err().kind(), ErrorKind::Input);
        } else {
            assert_passes(subject.unwrap(), large);
        }
    }

    macro_rules! in_each {
        ($($arithmetic:ident),+) => {$(
            mod $arithmetic {
                #[test]
                fn small_cases_pass() {
                    crate::gpu::on_the_gpu(&stringify!($arithmetic)[3..], false);
                }

                #[test]
                #[ignore = "the sizes of real models"]
                fn large_cases_pass() {
                    crate::gpu::on_the_gpu(&stringify!($arithmetic)[3..], true);
                }
            }
        )+};
    }

    in_each!(in_f32, in_tf32, in_f16, in_bf16);

    /// Any other GPU must refuse the kernel instead.
    mod hopper {
        use super::*;

        fn passes(arithmetic: &str, large: bool) {
            let device = Device::open(0).unwrap();
            let subject = Subject::hopper(&device, arithmetic, Cpu::new(2).unwrap());
            if device.capability() == (9, 0) {
                assert_passes(subject.unwrap(), large);
            } else {
                let error = subject.unwrap_err();
                assert!(error.kind() == ErrorKind::Input && error.to_string().contains("9.0"));
                assert!(Gpu::new(&device).unwrap().set_hopper(true).is_err());
            }
        }

        #[test]
        fn small_cases_pass_in_f16() {
            passes("f16", false);
        }

        #[test]
        fn small_cases_pass_in_bf16() {
            passes("bf16", false);
        }

        #[test]
        #[ignore = "the sizes of real models"]
        fn large_cases_pass() {
            passes("bf16", true);
        }
    }

    /// The CPU refuses it, but a GPU's targets cannot be read without a stall.
    #[test]
    fn a_class_out_of_range_gives_nan() -> Result<()> {
        let device = Device::open(0)?;
        let mut gpu = Gpu::new(&device)?;
        let op = Objective::new(Loss::CrossEntropy, 1, 3)?;
        let (logits, mut gradient) = (device.zeros::<f32>(3)?, device.zeros::<f32>(3)?);
        for class in [3, u32::MAX] {
            let (mut classes, mut tally, mut host) = (device.zeros(1)?, device.zeros(2)?, [0.0; 2]);
            gpu.stream().upload(&[class], classes.view_mut())?;
            let targets = Targets::Classes(classes.view());
            gpu.loss(&op, logits.view(), targets, Some(gradient.view_mut()), tally.view_mut())?;
            gpu.stream().download(tally.view(), &mut host)?;
            assert!(host[0].is_nan(), "class {class} gave {host:?}");
        }
        Ok(())
    }

    /// An empty batch has no tensor to be too long, but its windows' edges would overflow.
    #[test]
    fn a_pool_past_31_bits_is_refused() -> Result<()> {
        let device = Device::open(0)?;
        let (x, mut y) = (device.zeros::<f32>(0)?, device.zeros::<f32>(0)?);
        let op = Pool2d::adaptive_average([0, 1, 1 << 16, 1], [1 << 16, 1])?;
        let error = Gpu::new(&device)?.pool2d_forward(&op, x.view(), y.view_mut()).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains("2^31"), "{error}");
        Ok(())
    }

    /// One 4 GiB buffer is A, with its last row past element 2³¹, and then other layers' input.
    #[test]
    #[ignore = "needs 4 GiB on the GPU"]
    fn offsets_past_31_bits_are_right_or_refused() -> Result<()> {
        const N: usize = 256;
        let device = Device::open(0)?;
        let mut gpu = Gpu::new(&device)?;
        let mut a = device.zeros::<f16>((1 << 31) + 64)?;
        let (mut b, mut c) = (device.zeros::<f16>(N * 32)?, device.zeros::<f16>(N * 17)?);
        gpu.stream().upload(&[f16::ONE; N * 32], b.view_mut())?;
        // The thin, shallow, pipelined and unaligned kernels.
        for (m, k, first) in [(2, 32, 0), (17, 4, 0), (17, 32, 0), (17, 31, 1)] {
            let stride = (1 << 31) / (m - 1);
            for row in 0..m {
                let place = a.view_mut().slice(first + row * stride..)?.slice(..k)?;
                gpu.stream().upload(&vec![f16::from_f32(row as f32 + 1.0); k], place)?;
            }
            let op = Gemm::builder(m, N, k).row_strides([stride, N, N]).build()?;
            gpu.gemm(&op, a.view().slice(first..)?, b.view(), c.view_mut())?;
            let mut host = vec![f16::NAN; m * N];
            gpu.stream().download(c.view().slice(..m * N)?, &mut host)?;
            let sums = (0..m * N).map(|at| f16::from_f32(((at / N + 1) * k) as f32));
            assert_eq!(host, sums.collect::<Vec<_>>(), "{op:?}");
        }

        let op =
            Conv2d::builder([1, 1, 1 << 16, 1 << 15], 1, [1, 1]).stride([1 << 16; 2]).build()?;
        let (x, weight) = (a.view().slice(..1 << 31)?, device.zeros::<f32>(1)?);
        let y = c.view_mut().slice(..1)?;
        let error = gpu.conv2d_forward(&op, x, Parameters::from(weight.view()), y).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains("2^31"), "{error}");

        let op = Pool2d::adaptive_average([1, 2, 1 << 15, 1 << 15], [1, 1])?;
        let error = gpu.pool2d_forward(&op, x, c.view_mut().slice(..2)?).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains("2^31"), "{error}");
        let mut moments = device.zeros::<f64>(3)?;
        let op = BatchNorm::new(1 << 31, 1)?;
        let error = gpu.batch_norm_moments(&op, x, moments.view_mut()).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains("2^31"), "{error}");
        Ok(())
    }
}
