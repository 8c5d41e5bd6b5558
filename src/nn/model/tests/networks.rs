//! Batch norm, pools, residuals, and the built-in models that are made of them.

use super::*;

#[test]
fn vggs_and_resnets_have_kuanglius_sizes() {
    for (name, parameters, convs) in [
        ("vgg11", 9_231_114, 8),
        ("vgg13", 9_416_010, 10),
        ("vgg16", 14_728_266, 13),
        ("vgg19", 20_040_522, 16),
        ("resnet18", 11_173_962, 20),
        ("resnet34", 21_282_122, 36),
        ("resnet50", 23_520_842, 53),
        ("resnet101", 42_512_970, 104),
    ] {
        let model = Model::open(name).unwrap();
        assert_eq!((model.parameters(), model.convolutions(1).unwrap().len()), (parameters, convs));
        assert_eq!(model.output(), Shape::Features(10));
    }
}

#[test]
fn pools_and_batch_norm_take_pytorchs_arguments_and_defaults() {
    for (layer, dims) in [
        ("type = 'max_pool2d', kernel_size = [2, 3]", [4, 3, 3]),
        ("type = 'avg_pool2d', kernel_size = 3, stride = [1, 2], padding = 1", [4, 7, 5]),
        ("type = 'adaptive_avg_pool2d', output_size = [1, 12]", [4, 1, 12]),
    ] {
        assert_eq!(
            with_layers("[4, 7, 9]", &format!("{{ {layer} }}")).unwrap().output().dims(),
            dims
        );
    }
    for (keys, expected) in [("", [1e-5, 0.1]), (", eps = 1e-3, momentum = 1", [1e-3, 1.0])] {
        let model =
            with_layers("[4, 7, 9]", &format!("{{ type = 'batch_norm2d'{keys} }}")).unwrap();
        let (_, op) = model.batch_norms().next().unwrap();
        assert_eq!(([op.eps, op.momentum], model.parameters()), (expected, 8));
    }
}

#[test]
fn layers_inside_a_residual_are_named_after_it_unless_they_have_names() {
    let linear = "{ type = 'linear', out_features = 4 }";
    let inner = format!("{{ type = 'residual', name = 'in', body = [{linear}] }}");
    let layers = format!(
        "{linear}, {{ type = 'residual', body = [{linear}, {inner}], shortcut = [{linear}, \
         {{ type = 'linear', out_features = 4, name = 'own' }}] }}"
    );
    let model = with_layers("[4]", &layers).unwrap();
    let names: Vec<_> = model.all_layers().map(|layer| layer.name.as_str()).collect();
    assert_eq!(names, ["0", "1", "1.body.0", "in", "in.body.0", "1.shortcut.0", "own"]);
    assert_eq!(model.parameters(), 5 * 20);
}

#[test]
fn wrong_pools_batch_norms_and_residuals_are_refused() {
    let nested = |depth: usize| {
        let opening = "type = 'residual', body = [{ ".repeat(depth);
        format!("{opening}type = 'relu'{}", " }]".repeat(depth))
    };
    assert!(with_layers("[2]", &format!("{{ {} }}", nested(16))).is_ok());
    let pool = "{ type = 'max_pool2d', kernel_size = 2 }";
    let named = "{ type = 'batch_norm2d', name = 'a' }";
    for (keys, expected) in [
        ("type = 'max_pool2d'", "kernel_size is missing"),
        ("type = 'max_pool2d', kernel_size = 5", "larger than its padded 4×4"),
        ("type = 'avg_pool2d', kernel_size = 2, padding = 2", "at most half of kernel_size"),
        ("type = 'avg_pool2d', kernel_size = 2, ceil_mode = true", "ceil_mode is always false"),
        ("type = 'adaptive_avg_pool2d', output_size = 0", "output_size 0 must be from 1"),
        ("type = 'BatchNorm2d'", "did you mean \"batch_norm2d\"?"),
        ("type = 'batch_norm2d', num_features = 2", "num_features is inferred"),
        ("type = 'batch_norm2d', eps = -1", "layer \"0\": eps must be 0 or more"),
        ("type = 'batch_norm2d', momentum = nan", "momentum must be from 0 to 1"),
        ("type = 'residual'", "body is missing"),
        ("type = 'residual', body = []", "body is empty"),
        ("type = 'residual', body = { type = 'relu' }", "body must be a list of layers"),
        ("type = 'residual', body = [{ typ = 'relu' }]", "layer \"0.body.0\": unknown key"),
        (&format!("type = 'residual', body = [{pool}]"), "add a shortcut that gives [2, 2, 2]"),
        (&format!("type = 'residual', body = [{named}], shortcut = [{pool}]"), "the same shape"),
        (&format!("type = 'residual', body = [{named}], shortcut = [{named}]"), "already taken"),
        (&format!("type = 'residual', name = '{}'", "n".repeat(257)), "limit of 256 bytes"),
        (&nested(17), "past the limit of 16"),
    ] {
        assert_refused(with_layers("[2, 4, 4]", &format!("{{ {keys} }}")), expected);
    }
}
