//! The lines of Python that turn PyTorch's files into safetensors, since loading one takes PyTorch.

use std::path::Path;

use super::quote;

/// The number that opens a file of `torch.save`'s format before zip.
pub(super) const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// How `torch.save` laid a file out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Container {
    Zip,
    /// Current releases of PyTorch load this only by running its pickle in full.
    Legacy,
}

pub(super) fn has_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["pt", "pth"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// For a state dict, alone or under a key. Those that checkpoints commonly give it come first.
pub(super) fn convert_weights(path: &Path, container: Container) -> String {
    let pick = "next((w[k] for k in (\"state_dict\", \"model_state_dict\", \"model\", \"net\", *w) \
                if isinstance(w.get(k), dict) and any(map(torch.is_tensor, w[k].values()))), w)";
    convert(path, container, pick, "weights")
}

/// For samples alone, or with their labels in a pair or a dict, where they are the larger.
pub(super) fn convert_data(path: &Path, container: Container) -> String {
    let pick = "[w] if torch.is_tensor(w) else sorted(map(torch.as_tensor, [*w.values()][:2]), \
                key=torch.numel, reverse=True) if isinstance(w, dict) and \"x\" not in w else w; \
                w = w if isinstance(w, dict) else dict(zip(\"xy\", map(torch.as_tensor, w)))";
    convert(path, container, pick, "data")
}

/// `pick` makes a dict of the file's contents, `w`. The result takes a name that no file has.
fn convert(path: &Path, container: Container, pick: &str, stem: &str) -> String {
    let mut out = format!("{stem}.safetensors");
    for number in 2.. {
        if Path::new(&out).symlink_metadata().is_err() {
            break;
        }
        out = format!("{stem}-{number}.safetensors");
    }
    let (caution, weights_only) = match container {
        Container::Zip => ("", "True"),
        Container::Legacy => {
            ("loading its old format can run code, so only if you trust it, ", "False")
        }
    };
    format!(
        "{caution}convert it in Python: import torch, safetensors.torch as st; w = torch.load({}, \
         map_location=\"cpu\", weights_only={weights_only}); w = {pick}; w = {{k: \
         v.contiguous().clone() for k, v in w.items() if torch.is_tensor(v)}}; assert w, \"found \
         no tensors\"; st.save_file(w, \"{out}\")",
        quote::for_python(path)
    )
}
