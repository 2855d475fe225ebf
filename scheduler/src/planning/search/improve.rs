//! Better drafts: built anew in some order, or by rerouting a few jobs at a time.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::cost::Duty;
use super::draft::Draft;
use super::problem::{Allowance, Problem};
use super::route::{Goal, Route, Router};

/// How many exchanges are tried for each job that is not on its best route.
const EXCHANGES_PER_JOB: f64 = 4.0;
const MAX_RIVALS: usize = 3;
/// After this many jobs it shows whether a whole draft can be built with the work allowed.
const FAIR_SAMPLE: u64 = 300;

impl<'a> Draft<'a> {
    /// Builds whole drafts in the orders that suit the problem, and keeps the best.
    pub fn rebuild(&mut self, allowance: Allowance) {
        let problem = self.problem;
        let mut urgent: Vec<_> = problem.open_jobs().collect();
        let mut short = urgent.clone();
        problem.sort_by_urgency(&mut urgent);
        problem.sort_shortest_first(&mut short);
        let tolls = tolls_behind(problem, &short);
        let considerate = |job: usize| Goal::Considerate(tolls[job]);

        let first = if problem.tariff.is_some() { &urgent } else { &short };
        let Some(draft) = Self::in_order(problem, first, considerate, allowance) else { return };
        self.compete(draft, first, &tolls, allowance);
        if urgent.iter().any(|&job| problem.jobs[job].duty.is_deadline()) {
            let goal = |job: usize| match problem.jobs[job].duty.is_deadline() {
                true => Goal::Lean,
                false => considerate(job),
            };
            if (problem.tariff.is_none() || self.cost().misses_a_deadline())
                && let Some(draft) = Self::in_order(problem, &urgent, goal, allowance)
            {
                self.compete(draft, &short, &tolls, allowance);
            }
        }
        if problem.restricted && problem.tariff.is_none() && !allowance.is_spent() {
            let draft = Self::seated(problem, &urgent, |place| considerate(urgent[place]));
            self.compete(draft, &short, &tolls, allowance);
        }
    }

    fn in_order(
        problem: &'a Problem<'a>,
        jobs: &[usize],
        goal: impl Fn(usize) -> Goal,
        allowance: Allowance,
    ) -> Option<Self> {
        let mut draft = Self::empty(problem);
        let (spent_before, allowed) = (problem.spent(), allowance.left());
        for (placed, &job) in (0..).zip(jobs) {
            // Later jobs find a fuller timeline, so this is the least that all of them will take.
            let in_all = || (problem.spent() - spent_before) / placed * jobs.len() as u64;
            if allowance.is_spent() || placed >= FAIR_SAMPLE && in_all() > allowed {
                return None;
            }
            draft.place(job, goal(job));
        }
        Some(draft)
    }

    /// Hands out what `draft` left unused, first where it helps most, and keeps it if it wins.
    fn compete(&mut self, mut draft: Self, jobs: &[usize], tolls: &[f64], allowance: Allowance) {
        if self.problem.tariff.is_none() {
            draft.polish(jobs, |job| Goal::Considerate(tolls[job] / 3.0), allowance);
        }
        draft.polish(jobs, |_| Goal::Own, allowance);
        self.keep_if_better(draft);
    }

    fn polish(&mut self, jobs: &[usize], goal: impl Fn(usize) -> Goal, allowance: Allowance) {
        for &job in jobs.iter().take_while(|_| !allowance.is_spent()) {
            self.reroute(job, goal(job));
        }
    }

    /// Reroutes each job by itself, in the order in which they start, so that gaps close.
    pub fn compact(&mut self, allowance: Allowance) {
        let mut jobs: Vec<_> = self.problem.open_jobs().collect();
        jobs.sort_by_key(|&job| self.route(job).legs.first().map(|leg| leg.start));
        self.polish(&jobs, |_| Goal::Own, allowance);
    }

    /// The route that each job would take with the cluster to itself, as far as the work allows.
    pub fn wishes(&self, allowance: Allowance) -> Vec<(usize, Route)> {
        let problem = self.problem;
        let mut jobs: Vec<_> = problem.open_jobs().collect();
        jobs.sort_by_key(|&job| {
            (
                !self.route(job).cost.misses_a_deadline(),
                self.route(job).legs.first().map(|leg| leg.start),
            )
        });
        let wish = |job| (job, Router::new(problem, &problem.room, job).route(Goal::Own));
        jobs.into_iter().take_while(|_| !allowance.is_spent()).map(wish).collect()
    }

    pub fn is_short_of(&self, (job, wish): &(usize, Route)) -> bool {
        wish.cost.beats(self.route(*job).cost)
    }

    /// Moves and swaps: a job and some of those in the way of its wish are routed anew.
    pub fn exchange(
        &mut self,
        wishes: &[(usize, Route)],
        random: &mut ChaCha8Rng,
        allowance: Allowance,
    ) {
        let problem = self.problem;
        let above_ceiling = self.timeline.excess() > 0.0;
        for _ in 0..(EXCHANGES_PER_JOB * problem.settings.effort).ceil() as usize {
            let mut improved = false;
            for entry @ (job, wish) in wishes {
                let tries = match problem.jobs[*job].duty {
                    _ if self.is_short_of(entry) && self.route(*job).cost.misses_a_deadline() => 4,
                    Duty::Promise if above_ceiling => 1,
                    _ => usize::from(self.is_short_of(entry)),
                };
                for _ in (0..tries).take_while(|_| !allowance.is_spent()) {
                    improved |= self.exchange_around(*job, wish, random);
                }
            }
            if !improved && !self.cost().misses_a_deadline() {
                break;
            }
        }
    }

    fn exchange_around(&mut self, job: usize, wish: &Route, random: &mut ChaCha8Rng) -> bool {
        let problem = self.problem;
        let rivals: Vec<_> = problem
            .open_jobs()
            .filter(|&other| other != job && self.crosses(other, job, wish))
            .collect();
        problem.spend(4 * problem.jobs.len());
        let count = random.random_range(1..=MAX_RIVALS);
        let mut jobs: Vec<_> = rivals.sample(random, count).copied().collect();
        jobs.shuffle(random);
        jobs.insert(0, job);

        let width = jobs.len() as f64 / problem.gpus;
        let first = match random.random_range(0..4) {
            0 => Goal::Own,
            1 if problem.jobs[job].duty.is_deadline() && problem.tariff.is_none() => Goal::Lean,
            _ => Goal::Considerate(width * 4_f64.powf(random.random_range(-1.0..2.0))),
        };
        self.attempt(&jobs, |draft| {
            let (last, leading) = (jobs[jobs.len() - 1], &jobs[..jobs.len() - 1]);
            leading.iter().for_each(|&job| draft.place(job, first));
            draft.place(last, Goal::Own);
            if first != Goal::Own {
                for &job in leading {
                    draft.reroute(job, Goal::Own);
                }
            }
        })
    }

    /// Whether `other` holds something that `job` wishes for.
    fn crosses(&self, other: usize, job: usize, wish: &Route) -> bool {
        let jobs = &self.problem.jobs;
        let shared_limit = self.timeline.tracks().len() > self.problem.snapshot.gpu_groups.len();
        self.route(other).legs.iter().any(|leg| {
            wish.legs.iter().any(|wished| {
                let same_pool = || {
                    jobs[other].work.need(leg.shape).pool == jobs[job].work.need(wished.shape).pool
                };
                leg.start < wished.end && wished.start < leg.end && (shared_limit || same_pool())
            })
        })
    }
}

/// For each job, by how many of its own seconds one of its GPU seconds holds up those after it.
fn tolls_behind(problem: &Problem, order: &[usize]) -> Vec<f64> {
    let (mut tolls, mut behind) = (vec![0.0; problem.jobs.len()], 0.0);
    for &job in order.iter().rev() {
        tolls[job] = behind / problem.jobs[job].weight / problem.gpus;
        behind += problem.jobs[job].weight;
    }
    tolls
}
