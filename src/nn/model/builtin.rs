//! The built-in models, as model files. VGG's and ResNet's are written out when first asked for.

use std::sync::OnceLock;

/// Where a built-in model's file comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Builtin {
    File(&'static str),
    /// The convs before each of the five pools.
    Vgg([usize; 5]),
    /// The kind of block, and how many each of the four groups has.
    ResNet(Block, [usize; 4]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Block {
    /// Two 3×3 convs.
    Basic,
    /// A 3×3 conv between two 1×1 ones, of which the last gives four times the width.
    Bottleneck,
}

pub(super) const BUILTINS: [(&str, Builtin); 10] = [
    ("discriminator", Builtin::File(include_str!("../../../models/discriminator.toml"))),
    ("fashion", Builtin::File(include_str!("../../../models/fashion.toml"))),
    ("vgg11", Builtin::Vgg([1, 1, 2, 2, 2])),
    ("vgg13", Builtin::Vgg([2, 2, 2, 2, 2])),
    ("vgg16", Builtin::Vgg([2, 2, 3, 3, 3])),
    ("vgg19", Builtin::Vgg([2, 2, 4, 4, 4])),
    ("resnet18", Builtin::ResNet(Block::Basic, [2, 2, 2, 2])),
    ("resnet34", Builtin::ResNet(Block::Basic, [3, 4, 6, 3])),
    ("resnet50", Builtin::ResNet(Block::Bottleneck, [3, 4, 6, 3])),
    ("resnet101", Builtin::ResNet(Block::Bottleneck, [3, 4, 23, 3])),
];

const TASK: &str = r#"input = [3, 32, 32]
loss = "cross_entropy"

augment = [
  { type = "random_crop", size = 32, padding = 4 },
  { type = "random_horizontal_flip" },
  { type = "normalize", mean = [0.4914, 0.4822, 0.4465], std = [0.2023, 0.1994, 0.2010] },
]
"#;

const RECIPE: &str = r#"[train]
batch = 128
epochs = 200
optimizer = "sgd"
lr = 0.1
momentum = 0.9
weight_decay = 5e-4
schedule = "cosine"
"#;

const RELU: &str = r#"{ type = "relu" },"#;
const FLATTEN: &str = r#"{ type = "flatten" },"#;

/// The model file of the built-in model of this name, if there is one.
pub(super) fn source(name: &str) -> Option<&'static str> {
    static WRITTEN: [OnceLock<String>; BUILTINS.len()] =
        [const { OnceLock::new() }; BUILTINS.len()];
    let index = BUILTINS.iter().position(|&(known, _)| known == name)?;
    Some(match BUILTINS[index].1 {
        Builtin::File(text) => text,
        Builtin::Vgg(convs) => WRITTEN[index].get_or_init(|| file(name, &vgg(convs))),
        Builtin::ResNet(block, counts) => {
            WRITTEN[index].get_or_init(|| file(name, &resnet(block, counts)))
        }
    })
}

fn file(name: &str, lines: &[String]) -> String {
    format!(
        "# {name} for CIFAR-10, with the tensors' names and the recipe of kuangliu/pytorch-cifar.\n\
         {TASK}\nlayer = [\n  {}\n]\n\n{RECIPE}",
        lines.join("\n  ")
    )
}

/// Each layer before the head is `features.N`, for its position.
fn vgg(convs: [usize; 5]) -> Vec<String> {
    let mut lines = Vec::new();
    for (width, count) in [64, 128, 256, 512, 512].into_iter().zip(convs) {
        for _ in 0..count {
            let [first, second] = [0, 1].map(|ahead| format!("features.{}", lines.len() + ahead));
            lines.extend([conv(&first, width, 3, ""), batch_norm(&second), RELU.to_owned()]);
        }
        lines.push(r#"{ type = "max_pool2d", kernel_size = 2 },"#.to_owned());
    }
    lines.extend([FLATTEN.to_owned(), head("classifier")]);
    lines
}

fn resnet(block: Block, counts: [usize; 4]) -> Vec<String> {
    let mut channels = 64;
    let mut lines = Vec::from(normalized(["conv1", "bn1"].map(String::from), [channels, 3, 1]));
    lines.push(RELU.to_owned());
    for (group, (width, count)) in (1..).zip([64, 128, 256, 512].into_iter().zip(counts)) {
        for index in 0..count {
            let stride = if group > 1 && index == 0 { 2 } else { 1 };
            let convs: &[_] = match block {
                Block::Basic => &[[width, 3, stride], [width, 3, 1]],
                Block::Bottleneck => &[[width, 1, 1], [width, 3, stride], [4 * width, 1, 1]],
            };
            let output = convs[convs.len() - 1][0];
            let shortcut = (stride > 1 || output != channels).then_some([output, 1, stride]);
            lines.extend(residual(&format!("layer{group}.{index}"), convs, shortcut));
            lines.push(RELU.to_owned());
            channels = output;
        }
    }
    let pool = r#"{ type = "avg_pool2d", kernel_size = 4 },"#;
    lines.extend([pool.to_owned(), FLATTEN.to_owned(), head("linear")]);
    lines
}

/// Each conv is given as for [`normalized`].
fn residual(name: &str, convs: &[[usize; 3]], shortcut: Option<[usize; 3]>) -> Vec<String> {
    let indent = |line: String| format!("  {line}");
    let mut lines = vec![format!(r#"{{ name = "{name}", type = "residual", body = ["#)];
    for (number, &sizes) in (1..).zip(convs) {
        lines.extend((number > 1).then(|| indent(RELU.to_owned())));
        let names = ["conv", "bn"].map(|kind| format!("{name}.{kind}{number}"));
        lines.extend(normalized(names, sizes).map(indent));
    }
    if let Some(sizes) = shortcut {
        lines.push("], shortcut = [".to_owned());
        let names = [0, 1].map(|position| format!("{name}.shortcut.{position}"));
        lines.extend(normalized(names, sizes).map(indent));
    }
    lines.push("] },".to_owned());
    lines
}

/// A conv with no bias, and its batch norm.
fn normalized([first, second]: [String; 2], [width, kernel, stride]: [usize; 3]) -> [String; 2] {
    let stride = if stride > 1 { format!(", stride = {stride}") } else { String::new() };
    [conv(&first, width, kernel, &format!("{stride}, bias = false")), batch_norm(&second)]
}

fn conv(name: &str, width: usize, kernel: usize, more_keys: &str) -> String {
    let padding = if kernel > 1 { format!(", padding = {}", kernel / 2) } else { String::new() };
    let keys = format!("out_channels = {width}, kernel_size = {kernel}{padding}{more_keys}");
    format!(r#"{{ name = "{name}", type = "conv2d", {keys} }},"#)
}

fn batch_norm(name: &str) -> String {
    format!(r#"{{ name = "{name}", type = "batch_norm2d" }},"#)
}

fn head(name: &str) -> String {
    format!(r#"{{ name = "{name}", type = "linear", out_features = 10 }},"#)
}
