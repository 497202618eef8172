//! The architectures that the PTX can be specialised for.

/// Each is its compute capability, and serves later cards too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    #[default]
    Turing = 75,
    /// Adds asynchronous copies, and longer products on tensor cores.
    Ampere = 80,
    /// Adds kernels that start before the last has ended. Blackwell has those too.
    Hopper = 90,
}

/// CUDA 12.3, whose graphs let kernels overlap.
const OVERLAPPING_DRIVER: i32 = 12030;

impl Target {
    /// The latest that a card and its driver can run, unless the card is too old.
    pub fn of((major, minor): (i32, i32), driver: i32) -> Option<Self> {
        let latest = if driver < OVERLAPPING_DRIVER { Self::Ampere } else { Self::Hopper };
        std::iter::successors(Some(latest), |it| it.previous())
            .find(|&it| it as i32 <= 10 * major + minor)
    }

    pub fn previous(self) -> Option<Self> {
        match self {
            Self::Turing => None,
            Self::Ampere => Some(Self::Turing),
            Self::Hopper => Some(Self::Ampere),
        }
    }

    /// Applies the marks that `FROM_SM` and `BEFORE_SM` of `instructions.cuh` leave in the PTX.
    pub fn specialise(self, ptx: &str) -> String {
        let mut ptx = ptx.replacen(".target sm_75", &format!(".target sm_{}", self as i32), 1);
        for target in [Self::Ampere, Self::Hopper].into_iter().filter(|&it| it <= self) {
            let [added, dropped] = [
                format!("// from sm_{}: ", target as i32),
                format!("// before sm_{}", target as i32),
            ];
            let kept = ptx.lines().filter(|line| !line.ends_with(&dropped));
            ptx = kept.flat_map(|line| [line.strip_prefix(&added).unwrap_or(line), "\n"]).collect();
        }
        ptx
    }
}

#[cfg(test)]
mod tests {
    use super::Target::*;
    use super::*;

    #[test]
    fn a_card_gets_the_latest_that_it_and_its_driver_have() {
        let targets = [(6, 1), (7, 5), (8, 9), (12, 0)].map(|it| Target::of(it, 13000));
        assert_eq!(targets, [None, Some(Turing), Some(Ampere), Some(Hopper)]);
        assert_eq!(Target::of((9, 0), 12020), Some(Ampere));
    }

    #[test]
    fn marked_lines_come_and_go() {
        let ptx =
            ".target sm_75\nold; // before sm_80\n// from sm_80: new;\n// from sm_90: last;\n";
        assert_eq!(Turing.specialise(ptx), ptx);
        assert_eq!(Ampere.specialise(ptx), ".target sm_80\nnew;\n// from sm_90: last;\n");
        assert_eq!(Hopper.specialise(ptx), ".target sm_90\nnew;\nlast;\n");
    }
}
