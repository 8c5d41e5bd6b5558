//! Which ranks share memory, and who deals with whom between hosts.

/// A division of the ranks. Teams are numbered in order of their lowest ranks, and need not be of
/// one size or hold neighbouring ranks.
pub(in crate::comm) struct Teams {
    teams: Vec<Vec<usize>>,
    /// Each rank's team, and its place in it.
    places: Vec<(usize, usize)>,
}

impl Teams {
    /// Puts ranks with the same label together.
    pub(super) fn by<T: PartialEq>(labels: impl Iterator<Item = T>) -> Self {
        let (mut known, mut teams, mut places) = (Vec::new(), Vec::<Vec<_>>::new(), Vec::new());
        for (rank, label) in labels.enumerate() {
            let team = known.iter().position(|other| *other == label).unwrap_or(known.len());
            if team == known.len() {
                known.push(label);
                teams.push(Vec::new());
            }
            places.push((team, teams[team].len()));
            teams[team].push(rank);
        }
        Self { teams, places }
    }

    pub fn count(&self) -> usize {
        self.teams.len()
    }

    pub fn team_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub fn place_of(&self, rank: usize) -> usize {
        self.places[rank].1
    }

    /// The ranks of `rank`'s team.
    pub fn mates(&self, rank: usize) -> &[usize] {
        &self.teams[self.team_of(rank)]
    }

    /// The rank that deals with `rank` for a team. In its own team, that is itself.
    pub fn agent(&self, team: usize, rank: usize) -> usize {
        let team = &self.teams[team];
        team[self.place_of(rank) % team.len()]
    }
}

/// The teams that share memory, as one rank sees them.
pub(super) struct Team {
    pub teams: Teams,
    /// For each place in this rank's team, the ranks whose agent is there, in order.
    pub clients: Vec<Vec<usize>>,
}

impl Team {
    pub fn new(teams: Teams, rank: usize) -> Self {
        let mut clients = vec![Vec::new(); teams.mates(rank).len()];
        for client in 0..teams.places.len() {
            clients[teams.place_of(teams.agent(teams.team_of(rank), client))].push(client);
        }
        Self { teams, clients }
    }

    /// For each place, the sum over its clients.
    pub fn loads(&self, load: impl Fn(usize) -> usize) -> Vec<usize> {
        self.clients.iter().map(|clients| clients.iter().copied().map(&load).sum()).collect()
    }
}
