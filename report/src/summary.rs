//! The report's main figures and its caveats, in words.

use ebbtide_scheduler::Instant;

use crate::amounts::{UNKNOWN, figure};
use crate::calendar::local;
use crate::{Deadlines, Report, Side, Table};

/// One main figure.
pub struct Headline {
    pub label: &'static str,
    pub value: String,
    pub detail: String,
}

impl Report {
    /// The time that the report covers.
    pub fn title(&self) -> String {
        let [from, until] = [self.from, self.until].map(Instant::from);
        let kind = if self.simulated { "Simulated GPUs" } else { "GPUs" };
        let from = local(from, &self.zone, "%F %H:%M");
        format!("{kind} from {from} to {}", local(until, &self.zone, "%F %H:%M %Z"))
    }

    pub fn headlines(&self) -> [Headline; 5] {
        let (total, idle) = (&self.total, &self.idle);
        let Deadlines { met, missed } = self.deadlines;
        let of_which_idle = |whole: Option<f64>, part, unit, signal| match whole {
            Some(_) => format!("{} of it for idle GPUs", with_unit(part, unit)),
            None if total.kwh == Some(0.0) => "nothing was recorded".into(),
            None if total.kwh.is_none() => "the energy is unknown".into(),
            None => format!("no {signal} signal covers this time"),
        };
        let [measured, estimated] = [total.measured_kwh, total.estimated_kwh].map(figure);
        [
            Headline {
                label: "Energy",
                value: with_unit(total.kwh, "kWh"),
                detail: format!("{measured} measured, {estimated} estimated"),
            },
            Headline {
                label: "Cost",
                value: with_unit(total.cost, self.money()),
                detail: of_which_idle(total.cost, idle.cost, self.money(), "price"),
            },
            Headline {
                label: "CO2",
                value: with_unit(total.co2_kg, "kg"),
                detail: of_which_idle(total.co2_kg, idle.co2_kg, "kg", "carbon"),
            },
            Headline {
                label: "Idle",
                value: with_unit(Some(idle.gpu_hours), "GPU h"),
                detail: format!(
                    "of {} billed; they drew {}",
                    figure(total.gpu_hours),
                    with_unit(idle.kwh, "kWh")
                ),
            },
            Headline {
                label: "Deadlines",
                value: format!("{met} met"),
                detail: format!("{missed} missed"),
            },
        ]
    }

    /// The run against first come, first served, in the figures that are known for both.
    pub fn comparison_table(&self) -> Option<Table> {
        let comparison = self.first_come_first_served.as_ref()?;
        let sides = [comparison.this_run, comparison.baseline];
        let amount = |name: String, of: fn(Side) -> Option<f64>| {
            let (ours, theirs) = (of(sides[0])?, of(sides[1])?);
            // A share of a bill that is zero or negative would mislead.
            let percent = (theirs > 0.0).then(|| 100.0 * (ours - theirs) / theirs);
            let change = percent.map_or_else(|| figure(ours - theirs), |p| format!("{p:+.1}%"));
            Some(vec![name, figure(ours), figure(theirs), change])
        };
        let count = |name: &str, of: fn(Side) -> usize| {
            let [ours, theirs] = sides.map(|side| of(side) as i64);
            let change = if ours == theirs { "0".into() } else { format!("{:+}", ours - theirs) };
            Some(vec![name.into(), ours.to_string(), theirs.to_string(), change])
        };
        // The estimate keeps the energy and the jobs as they were, so it says nothing about them.
        let simulated = |_: &Vec<String>| !comparison.estimated;
        let rows = [
            amount(format!("Cost, {}", self.money()), |side| side.cost),
            amount("CO2, kg".into(), |side| side.co2_kg),
            amount("Energy, kWh".into(), |side| side.kwh).filter(simulated),
            amount("Mean completion, h".into(), |side| Some(side.mean_completion_s? / 3600.0)),
            count("Jobs completed", |side| side.completed).filter(simulated),
            count("Completed by their deadline", |side| side.deadlines_met),
        ];
        let estimate = if comparison.estimated { " (estimate)" } else { "" };
        let baseline = format!("First come, first served{estimate}");
        Some(Table {
            header: vec![String::new(), "This run".into(), baseline, "Change".into()],
            rows: rows.into_iter().flatten().collect(),
            text_columns: 1,
        })
    }

    pub(crate) fn caveats(&self) -> Vec<String> {
        let comparison = self.first_come_first_served.as_ref();
        let is_scenario = comparison.is_some_and(|comparison| !comparison.estimated);
        let extras = if is_scenario { "but no fees or PUE" } else { "the fees and the PUE" };
        let mut notes = vec![
            format!(
                "This covers GPUs only, not CPUs, memory or the network. Cost and CO2 include the \
                 idle GPUs, {extras}."
            ),
            "Slurm bills the whole allocation, so idle GPU hours still count against it.".into(),
        ];
        if self.simulated {
            notes.push("The GPUs are simulated. No real energy was measured.".into());
        } else if self.total.estimated_kwh > 0.0 {
            notes.push("Estimated energy comes from assumed watts, not from a reading.".into());
        }
        let unknown = self.jobs.iter().filter(|job| job.amounts.kwh.is_none()).count();
        if unknown > 0 {
            notes.push(format!(
                "The totals leave out {unknown} of the jobs: their draw is unknown."
            ));
        }
        let gaps = [
            ("Cost", "price", self.total.cost, self.total.kwh_without_price),
            ("CO2", "carbon", self.total.co2_kg, self.total.kwh_without_carbon),
        ];
        for (name, signal, _, kwh) in gaps.iter().filter(|gap| gap.2.is_some() && gap.3 > 0.0) {
            notes.push(format!(
                "{name} leaves out {} kWh for which there was no {signal} signal; * marks where.",
                figure(*kwh)
            ));
        }
        if self.total.co2_kg.is_some() {
            notes.push(
                "CO2 is energy times the signal's intensity. It is not a measure of the emissions \
                 that the grid avoided."
                    .into(),
            );
        }
        if comparison.is_some_and(|comparison| comparison.estimated) {
            notes.push(
                "First come, first served is an estimate: each job keeps its energy and mean size \
                 and runs unbroken, in the order of submission, ignoring restrictions. It shows \
                 the effect of timing alone, and only for jobs that the signal covers."
                    .into(),
            );
        }
        notes
    }

    pub(crate) fn money(&self) -> &str {
        self.currency.as_deref().unwrap_or_default()
    }
}

fn with_unit(value: Option<f64>, unit: &str) -> String {
    value.map_or(UNKNOWN.into(), |value| format!("{} {unit}", figure(value)).trim_end().into())
}
