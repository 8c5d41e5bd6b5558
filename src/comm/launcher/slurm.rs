//! Slurm's lists of hosts, such as `gpu[03-05,09],login1`.

/// The first host of a list and whether there are more, or `None` if the list is malformed.
pub(super) fn first_host(list: &str) -> Option<(String, bool)> {
    let (mut host, mut more, mut rest) = (String::new(), false, list.trim());
    loop {
        let end = rest.find(['[', ']', ',']).unwrap_or(rest.len());
        host.push_str(&rest[..end]);
        rest = &rest[end..];
        let Some(bracketed) = rest.strip_prefix('[') else { break };
        let (numbers, after) = bracketed.split_once(']')?;
        let first = numbers.split([',', '-']).next()?;
        first.parse::<u64>().ok()?;
        host.push_str(first);
        more |= numbers.split([',', '-']).any(|number| number != first);
        rest = after;
    }
    (!host.is_empty() && !rest.starts_with(']')).then_some((host, more || !rest.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::first_host;

    #[test]
    fn the_first_host_keeps_its_zeros_and_suffix() {
        for (list, host, more) in [
            ("node7", "node7", false),
            ("node[7]", "node7", false),
            ("alpha,beta", "alpha", true),
            ("gpu-[008-011,20],login", "gpu-008", true),
            ("a1,b[1-2]", "a1", true),
            ("rack[1-2]-n[03,05].ib", "rack1-n03.ib", true),
        ] {
            assert_eq!(first_host(list), Some((host.into(), more)), "{list}");
        }
        for list in ["", ",a", "n[1-2", "n[]", "n[x]", "n]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }
}
