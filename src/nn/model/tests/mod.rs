mod networks;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use crate::ErrorKind;

fn parse(text: &str) -> Result<Model> {
    Model::parse(text, "m.toml")
}

/// A model whose layers are on line 2.
fn with_layers(input: &str, layers: &str) -> Result<Model> {
    parse(&format!("input = {input}\nlayer = [{layers}]"))
}

/// A convolution over 4×8×8, with more keys.
fn with_conv(keys: &str) -> Result<Model> {
    with_layers("[4, 8, 8]", &format!("{{ type = 'conv2d', out_channels = 6, {keys} }}"))
}

/// A model whose `[train]` keys start on line 4.
fn with_train(keys: &str) -> Result<Model> {
    parse(&format!("input = [4]\nlayer = [{{ type = 'relu' }}]\n[train]\n{keys}"))
}

fn open_bytes(bytes: &[u8]) -> Result<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Model::open(&file)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.expect_err(expected);
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().contains(expected), "{expected:?} is not in: {error}");
}

#[test]
fn builtins_have_pytorchs_sizes() {
    let model = Model::open("discriminator").unwrap();
    assert_eq!(model.parameters(), 138_905_153);
    assert_eq!(model.training_loss().unwrap(), Loss::BceWithLogits);
    assert_eq!(model.layers[8].name, "8");
    assert_eq!(model.layers[9].name, "classifier.0");
    assert_eq!(model.layers[9].input, Shape::Features(131_072));
    let convolutions = model.convolutions(3).unwrap();
    assert_eq!(convolutions.len(), 8);
    assert_eq!(convolutions[7].output_shape(), [3, 512, 16, 16]);
    assert_refused(model.convolutions(usize::MAX), "discriminator: layer \"features.0\": ");

    let model = Model::open("fashion").unwrap();
    assert_eq!((model.parameters(), model.output()), (206_922, Shape::Features(10)));
}

#[test]
fn layers_take_pytorchs_arguments_and_defaults() {
    let keys = "kernel_size = [3, 2], stride = [2, 1], padding = [0, 3], dilation = [1, 2], \
                groups = 2, bias = false";
    let model = with_conv(keys).unwrap();
    assert_eq!((model.output().dims(), model.parameters()), (vec![6, 3, 12], 72));
    let model = with_conv("kernel_size = 3").unwrap();
    assert_eq!((model.output().dims(), model.parameters()), (vec![6, 6, 6], 222));

    for (keys, slope) in [("", 0.01), (", negative_slope = -2", -2.0)] {
        let model = with_layers("[4]", &format!("{{ type = 'leaky_relu'{keys} }}")).unwrap();
        assert_eq!(model.layers[0].kind, LayerKind::Activation(Activation::LeakyRelu(slope)));
    }
}

#[test]
fn padding_may_be_a_word() {
    for (keys, dims) in [
        ("kernel_size = 3, padding = 'valid'", [6, 6, 6]),
        ("kernel_size = [5, 1], padding = 'same'", [6, 8, 8]),
        ("kernel_size = [2, 3], dilation = [2, 3], padding = 'same'", [6, 8, 8]),
    ] {
        assert_eq!(with_conv(keys).unwrap().output().dims(), dims, "{keys}");
    }
}

#[test]
fn an_error_gives_the_line_of_its_key() {
    let text = "input = [1, 2, 2]\n\n[[layer]]\nname = 'features.3'\ntype = 'conv2d'\n\
                out_channels = 1\nkernel_size = 5\npadding = 1\n";
    let expected = "m.toml:7: layer \"features.3\": kernel_size 5 is larger than its padded 4×4";
    for line_end in ["\n", "\r\n", "\r"] {
        assert_refused(parse(&text.replace('\n', line_end)), expected);
    }
    let text = text.replace("out_channels = 1\n", "");
    assert_refused(parse(&text), "m.toml:3: layer \"features.3\": out_channels is missing");
}

#[test]
fn wrong_convolutions_are_refused() {
    for (keys, expected) in [
        ("kernel = 3", "m.toml:2: layer \"0\": unknown key \"kernel\"; did you mean \"kernel_size"),
        ("kernel_size = 3, zzz = 1", "\"zzz\"; the keys are type, name, out_channels"),
        ("kernel_size = 3, in_channels = 4", "in_channels is inferred"),
        ("kernel_size = 3, lr = 4", "lr belongs in the [train] table"),
        ("kernel_size = '3'", "kernel_size must be a whole number or [height, width], not '3'"),
        ("kernel_size = [3, 3, 3]", "not [3, 3, 3]"),
        ("kernel_size = [3, 2.5]", "must be a whole number, not 2.5"),
        ("kernel_size = -3", "kernel_size -3 may not be negative"),
        ("kernel_size = 0", "kernel_size 0 must be from 1"),
        ("kernel_size = 99999999999999999999", "is too large"),
        ("kernel_size = 3, stride = 0", "stride 0 must be from 1"),
        ("kernel_size = 3, groups = 4", "groups 4 must divide"),
        ("kernel_size = 3, bias = 1", "bias must be true or false, not 1"),
        ("kernel_size = 3, padding = 'SAME'", "did you mean \"same\"?"),
        ("kernel_size = 3, padding = 'same', stride = 2", "needs a stride of 1"),
        ("kernel_size = [3, 2], padding = 'same'", "use an odd kernel_size"),
        ("kernel_size = 0x7fffffffffffffff, dilation = 9, padding = 'same'", "must be from 1"),
    ] {
        assert_refused(with_conv(keys), expected);
    }
}

#[test]
fn wrong_layers_are_refused() {
    let wide = "{ type = 'linear', out_features = 16000000 },".repeat(3);
    for (input, layers, expected) in [
        ("[4]", "", "m.toml:2: the model has no layers"),
        ("[4]", "'relu'", "layer must be a table"),
        ("[4]", "{}", "type is missing"),
        ("[4]", "{ typ = 'relu' }", "did you mean \"type\"?"),
        ("[4]", "{ type = 'LeakyReLU' }", "did you mean \"leaky_relu\"?"),
        ("[4]", "{ type = 'dense' }", "did you mean \"linear\"?"),
        ("[4]", "{ type = 'max_pool2d', kernel_size = 2 }", "max_pool2d needs an image"),
        ("[4]", "{ type = 'leaky_relu', negative_slope = nan }", "must be a finite"),
        ("[4]", "{ type = 'leaky_relu', negative_slope = 1e60 }", "must be a finite"),
        ("[4]", "{ type = 'linear', out_features = 0 }", "must be at least 1"),
        ("[4]", "{ type = 'linear', out_features = 0x7fffffffffffffff }", "past the limit"),
        ("[4]", &wide, "layer \"2\": the model is past the limit"),
        ("[4]", "{ type = 'conv2d' }", "its input is 4 features"),
        ("[1, 2, 2]", "{ type = 'linear', out_features = 1 }", "type = \"flatten\" before it"),
        ("[28, 28]", "", "m.toml:1: input must be the shape of one sample"),
        ("784", "", "input must be the shape of one sample"),
        ("[3, 0, 4]", "", "no size may be 0"),
        ("[4294967296, 4294967296, 4294967296]", "", "past the limit"),
    ] {
        assert_refused(with_layers(input, layers), expected);
    }
}

#[test]
fn names_must_tell_tensors_apart() {
    let linear = |name: &str| format!("{{ type = 'linear', out_features = 2, name = {name} }},\n");
    let unnamed = "{ type = 'linear', out_features = 2 }";
    for (layers, expected) in [
        (linear("'a'") + &linear("'a'"), "m.toml:3: layer \"a\": name is already taken"),
        (linear("'1'") + unnamed, "already taken by the layer on line 2"),
        (linear("''"), "name is empty"),
        (linear("'fc.'"), "words joined by dots"),
        (linear("'fc '"), "words joined by dots"),
        (linear("3"), "name must be text in quotes, not 3"),
    ] {
        assert_refused(with_layers("[4]", &layers), expected);
    }
    assert!(with_layers("[4]", &(linear("'1'") + "{ type = 'relu' }")).is_ok());
}

#[test]
fn wrong_documents_are_refused() {
    for (text, expected) in [
        (" \n", "m.toml: the model file is empty"),
        ("# nothing", "m.toml: input is missing"),
        ("input = [4]", "m.toml: layer is missing"),
        ("input = [4]\nlayers = []", "m.toml:2: unknown key \"layers\"; did you mean \"layer\"?"),
        ("input = [4]\n[layer]\ntype = 'relu'", "each headed [[layer]], not [layer]"),
        ("[[layer]]\ntype = 'relu'\ninput = [4]", "at the top of the file"),
        ("loss = 'CrossEntropyLoss'", "did you mean \"cross_entropy\"?"),
        ("input = [4]\naugment = 3", "augment must be a list of tables"),
        ("lr = 0.1", "lr belongs in the [train] table"),
        ("train = 3", "train must be a table"),
        ("input = [4]\ninput = [4]", "m.toml:2: not valid TOML: duplicate key"),
        ("input = (3, 8, 8)", "pairs as [3, 3]"),
        ("loss = “mse”", "(U+201C) in plain ASCII"),
        (&format!("input = {}", "[".repeat(100_000)), "not valid TOML"),
    ] {
        assert_refused(parse(text), expected);
    }
}

#[test]
fn every_setting_is_read() {
    let keys = "batch = 1_000\nsteps = 0\naccumulate = 2\nseed = 18446744073709551615\n\
                no_shuffle = true\noptimizer = 'adamw'\nlr = 1\nbetas = [0, 0.99]\neps = 1e-6\n\
                momentum = 0.5\nweight_decay = 0.25\nschedule = 'cosine'\nwarmup = 7";
    let all = Settings {
        batch: Some(1000),
        steps: Some(0),
        epochs: None,
        accumulate: Some(2),
        seed: Some(u64::MAX),
        no_shuffle: Some(true),
        optimizer: Some(OptimizerKind::AdamW),
        lr: Some(1.0),
        betas: Some([0.0, 0.99]),
        eps: Some(1e-6),
        momentum: Some(0.5),
        weight_decay: Some(0.25),
        schedule: Some(RateSchedule::Cosine),
        warmup: Some(7),
    };
    assert_eq!(with_train(keys).unwrap().settings(), &all);
    assert_eq!(Settings::default().or(&all), all);
    assert_eq!(all.or(Model::open("fashion").unwrap().settings()), all);
    let epochs = Settings { epochs: Some(3), ..Settings::default() };
    assert_eq!(epochs.or(&all), Settings { steps: None, epochs: Some(3), ..all });
}

#[test]
fn wrong_settings_are_refused() {
    for (keys, expected) in [
        ("seed = 1\nbatch = 0", "m.toml:5: [train]: batch must be at least 1"),
        ("accumulate = 0", "m.toml:4: [train]: accumulate must be at least 1"),
        ("epochs = 0", "epochs must be at least 1"),
        ("batch = 5000000000", "past the limit"),
        ("steps = 1\nepochs = 1", "m.toml:4: [train]: steps and epochs both"),
        ("lr = -1", "m.toml:4: [train]: lr -1.0 must be"),
        ("lr = '1e-3'", "lr must be a number"),
        ("betas = [0.9, 1]", "m.toml:4: [train]: betas [0.9, 1.0] must"),
        ("betas = 0.9", "betas must be two numbers"),
        ("eps = nan", "m.toml:4: [train]: eps NaN"),
        ("momentum = -0.1", "m.toml:4: [train]: momentum -0.1"),
        ("weight_decay = inf", "m.toml:4: [train]: weight_decay inf"),
        ("weight-decay = 0.1", "did you mean \"weight_decay\"?"),
        ("learning_rate = 0.1", "did you mean \"lr\"?"),
        ("optimizer = 'AdamW'", "did you mean \"adamw\"?"),
        ("ranks = 2", "pass it as the flag --ranks"),
        ("sync = 'shard'", "pass it as the flag --sync"),
        ("schedule = 'cosin'", "did you mean \"cosine\""),
        ("loss = 'mse'", "loss belongs at the top of the file"),
    ] {
        assert_refused(with_train(keys), expected);
    }
}

#[test]
fn optimizers_are_named_as_in_flags() {
    use OptimizerKind::{Adam, AdamW, Sgd};
    for (name, kind) in [("adam", Adam), ("adamw", AdamW), ("sgd", Sgd)] {
        assert_eq!((name.parse().ok(), kind.to_string()), (Some(kind), name.into()));
    }
    assert_refused("lion".parse::<OptimizerKind>(), "the optimizers are adam, adamw and sgd");
}

#[test]
fn a_loss_must_fit_its_model_only_for_training() {
    let conv = "{ type = 'conv2d', out_channels = 1, kernel_size = 2 }";
    let loss = |loss: &str, layers: &str| {
        parse(&format!("input = [1, 2, 2]\n{loss}\nlayer = [{layers}]")).unwrap().training_loss()
    };
    let flat = format!("{conv}, {{ type = 'flatten' }}");
    assert_refused(loss("", conv), "m.toml: training needs a loss");
    assert_refused(loss("loss = 'mse'", "{ type = 'relu' }"), "no parameters");
    assert_refused(loss("loss = 'cross_entropy'", conv), "add a flatten layer");
    assert_refused(loss("loss = 'cross_entropy'", &flat), "single output");
    assert_refused(loss("loss = 'bce'", &flat), "m.toml:2: bce needs probabilities");
    assert_eq!(loss("loss = 'mse'", conv).unwrap(), Loss::Mse);
    let squashed = format!("{conv}, {{ type = 'sigmoid' }}, {{ type = 'flatten' }}");
    assert_eq!(loss("loss = 'bce'", &squashed).unwrap(), Loss::Bce);
}

#[test]
fn files_are_read_as_editors_save_them() {
    let source = Model::builtin_source("fashion").unwrap();
    let plain = parse(source).unwrap();
    let windows = format!("# café\n{source}").replace('\n', "\r\n");
    let mut files = vec![[b"# caf\xe9\n", source.as_bytes()].concat()];
    for text in [format!("\u{feff}{windows}"), windows] {
        files.push(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
        files.push(text.encode_utf16().flat_map(u16::to_be_bytes).collect());
        files.push(text.into_bytes());
    }
    for bytes in files {
        let model = open_bytes(&bytes).unwrap();
        assert_eq!((&model.layers, model.settings()), (&plain.layers, plain.settings()));
    }
}

#[test]
fn what_is_not_a_model_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(Model::open(&folder), "it is a folder");
    assert_refused(Model::open(folder.path().join("m.toml")), "are discriminator, fashion, vgg11");
    assert_refused(Model::open("fashon"), "did you mean \"fashion\"?");
    assert_refused(Model::builtin_source("vgg"), "resnet50 and resnet101");
    assert_refused(open_bytes(b""), "is empty");
    assert_refused(open_bytes(b"\x48\0\0\0\0\0\0\0{\"0.weight\":{}}"), "binary file");
    assert_refused(open_bytes(b"PK\x03\x04\0\0\x08\x08"), "binary file");
    assert_refused(open_bytes(&vec![b'#'; text::MAX_BYTES + 1]), "limit of 1 MiB");
    let latin1 = b"input = [4]\nlayer = [{ type = 'relu', name = 'caf\xe9' }]";
    assert_refused(open_bytes(latin1), "save the file as UTF-8");
}

/// Words that take the place of a file's own: edge values, other types and broken syntax.
const REPLACEMENTS: &str = "0 1 2 7 -1 1048576 4294967296 281474976710656 9223372036854775807 \
    18446744073709551615 1e400 nan 0.5 true \"same\" \"flatten\" \"linear\" \"conv2d\" \"bce\" [] \
    \"residual\" [1,9] {} groups dilation stride name 1979-05-27 \" [ é #";

/// Short files that between them have every kind of layer and key.
fn sources() -> Vec<&'static str> {
    let residual = "input = [2, 6, 6]\nloss = 'mse'\nlayer = [\n{ type = 'residual', body = [\n\
        { type = 'avg_pool2d', kernel_size = 3, stride = 2, padding = 1 },\n\
        { type = 'residual', body = [{ type = 'batch_norm2d', eps = 1e-3, momentum = 0.5 }] },\n\
        ], shortcut = [{ type = 'adaptive_avg_pool2d', output_size = 3 }] },\n]\n";
    let builtins = ["discriminator", "fashion"].map(|name| Model::builtin_source(name).unwrap());
    [builtins, [include_str!("../../../../models/fashion-bn.toml"), residual]].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_altered_file_is_sound_or_refused_by_name(
        source in select(sources()),
        edits in prop::collection::vec(
            (any::<Index>(), select(REPLACEMENTS.split(' ').collect::<Vec<_>>()), any::<bool>()),
            1..3,
        ),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let mut words: Vec<String> =
            source.split_inclusive([' ', ',', '\n']).map(String::from).collect();
        let values: Vec<usize> = (1..words.len()).filter(|&i| words[i - 1] == "= ").collect();
        for (place, replacement, keep_syntax) in edits {
            let index = if keep_syntax { *place.get(&values) } else { place.index(words.len()) };
            let separator = words[index].pop().unwrap();
            words[index] = format!("{replacement}{separator}");
        }
        words.truncate(cut.map_or(words.len(), |cut| cut.index(words.len())));

        match parse(&words.concat()).and_then(|model| model.training_loss().map(|_| model)) {
            Ok(model) => {
                let mut shape = model.input;
                for layer in &model.layers {
                    prop_assert_eq!(layer.input, shape);
                    shape = layer.output;
                    prop_assert!((1..=ops::MAX_ELEMENTS).contains(&shape.len()));
                }
                prop_assert!(model.parameters() <= ops::MAX_ELEMENTS as u64);
                prop_assert!(model.settings().check().is_ok());
            }
            Err(error) => {
                let message = error.to_string();
                prop_assert_eq!(error.kind(), ErrorKind::Input);
                prop_assert!(message.starts_with("m.toml:") && !message.contains('\n'), "{message}");
            }
        }
    }
}
