//! The tables of profiles and jobs.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use ebbtide_scheduler::planning::Allotment;
use ebbtide_scheduler::{GpuType, Span, Watts};
use itertools::Itertools;

use super::error::Expected::{Count, NotNegative, Positive, Seconds};
use super::error::{Fault, ScenarioError};
use super::table::{Row, Table};
use super::{Job, JobPhase, Scenario, Speed};

const JOB_COLUMNS: &[&str] = &["job", "submit_s", "deadline_s", "profile", "steps", "gpus", "mode"];
const PROFILE_COLUMNS: &[&str] = &["profile", "gpu_type", "gpus", "step_s", "watts", "restart_s"];
const NEEDED_PROFILE_COLUMNS: &[&str] = PROFILE_COLUMNS.split_at(4).0;

type Profiles = HashMap<String, Arc<[Speed]>>;

impl Scenario {
    /// Adds the jobs to a scenario that has its nodes.
    pub(super) fn read_jobs(&mut self, jobs: &Path, profiles: &Path) -> Result<(), ScenarioError> {
        let profiles = self.read_profiles(profiles)?;
        let table = Table::read(jobs, JOB_COLUMNS)?;
        self.warnings.extend(table.ignored_columns(JOB_COLUMNS));
        let capacity = self.capacity();
        let mut indices = HashMap::new();
        for row in table.rows() {
            let job = self.job(&row, &profiles).map_err(|fault| row.refuse(fault))?;
            let index = *indices.entry(job.name.clone()).or_insert(self.jobs.len());
            match self.jobs.get_mut(index) {
                Some(earlier) => earlier.evolve_into(job).map_err(|fault| row.refuse(fault))?,
                None => self.jobs.push(job),
            }
            let fits = self.jobs[index].check_last_phase(row.text("profile"), &capacity);
            fits.map_err(|fault| row.refuse(fault))?;
        }
        if self.jobs.is_empty() { Err(Fault::EmptyJobTable.at(jobs, None)) } else { Ok(()) }
    }

    fn read_profiles(&mut self, file: &Path) -> Result<Profiles, ScenarioError> {
        let table = Table::read(file, NEEDED_PROFILE_COLUMNS)?;
        self.warnings.extend(table.ignored_columns(PROFILE_COLUMNS));
        let mut profiles: HashMap<String, Vec<Speed>> = HashMap::new();
        for row in table.rows() {
            let profile = row.name("profile").map_err(|fault| row.refuse(fault))?;
            let speed = self.speed(&row).map_err(|fault| row.refuse(fault))?;
            let speeds = profiles.entry(profile.into()).or_default();
            if speeds.iter().any(|earlier| earlier.allotment == speed.allotment) {
                let (profile, Allotment { gpu_type, size }) = (profile.into(), speed.allotment);
                return Err(row.refuse(Fault::RepeatedRow { profile, size, gpu_type }));
            }
            speeds.push(speed);
        }
        let capacity = self.capacity();
        let types = profiles.values().flatten().map(|speed| &speed.allotment.gpu_type);
        for absent in types.filter(|name| !capacity.contains_key(name)).sorted().dedup() {
            let file = file.display();
            self.warnings.push(format!("{file}: no node has `{absent}`, so its rows are not used"));
        }
        let lacks_watts = profiles.values().flatten().any(|speed| speed.watts.is_none());
        let has_signal = self.signals.price.is_some() || self.signals.carbon.is_some();
        if lacks_watts && (has_signal || !self.restrictions.is_empty()) {
            self.warnings.push(format!(
                "{}: some rows have no `watts`; the scheduler assumes a typical draw for them, \
                 and the energy of a run that uses them is unknown",
                file.display()
            ));
        }
        Ok(profiles.into_iter().map(|(name, speeds)| (name, speeds.into())).collect())
    }

    fn speed(&self, row: &Row) -> Result<Speed, Fault> {
        let name = row.name("gpu_type")?;
        let mut known = self.nodes.iter().map(|group| &group.gpu_type);
        let known = known.find(|known| known.as_str().eq_ignore_ascii_case(name));
        let gpu_type = known.cloned().unwrap_or_else(|| name.into());
        let size = row.number("gpus", Count)?;
        let watts = row.optional("watts", NotNegative)?.map(Watts);
        let idle = self.idle(&gpu_type) * size;
        if let Some(watts) = watts.filter(|&watts| watts < idle) {
            return Err(Fault::DrawBelowIdle { watts, idle });
        }
        Ok(Speed {
            allotment: Allotment { gpu_type, size: size as u32 },
            step_s: row.number("step_s", Positive)?,
            watts,
            restart: Span::from_secs_f64(row.optional("restart_s", Seconds)?.unwrap_or(0.0)),
        })
    }

    fn job(&self, row: &Row, profiles: &Profiles) -> Result<Job, Fault> {
        let name = row.name("job")?.to_owned();
        let submit_s = row.number("submit_s", Seconds)?;
        let deadline_s = row.optional("deadline_s", Seconds)?;
        if deadline_s.is_some_and(|deadline_s| deadline_s < submit_s) {
            return Err(Fault::DeadlineFirst(name));
        }
        let profile = row.name("profile")?;
        let speeds = profiles.get(profile).ok_or_else(|| Fault::UnknownProfile(profile.into()))?;
        let rigid = match row.text("mode").to_lowercase().as_str() {
            "rigid" => true,
            "malleable" => false,
            _ => {
                let (value, expected) = (row.text("mode").into(), "rigid or malleable");
                return Err(Fault::Value { name: "mode", value, expected });
            }
        };
        Ok(Job {
            name,
            submit: self.start + Span::from_secs_f64(submit_s),
            deadline: deadline_s.map(|seconds| self.start + Span::from_secs_f64(seconds)),
            gpus: row.number("gpus", Count)? as u32,
            rigid,
            phases: vec![JobPhase {
                steps: row.number("steps", Positive)?,
                speeds: speeds.clone(),
            }],
        })
    }
}

impl Job {
    fn evolve_into(&mut self, later: Self) -> Result<(), Fault> {
        let agreements = [
            ("submit_s", self.submit == later.submit),
            ("deadline_s", self.deadline == later.deadline),
            ("mode", self.rigid == later.rigid),
            ("gpus", self.gpus == later.gpus || !self.rigid),
        ];
        if let Some((column, _)) = agreements.into_iter().find(|(_, agrees)| !agrees) {
            return Err(Fault::PhasesDisagree { job: later.name, column });
        }
        self.phases.extend(later.phases);
        Ok(())
    }

    /// A malleable job only needs some row that fits; a rigid one needs one for all its phases.
    fn check_last_phase(
        &self,
        profile: &str,
        capacity: &BTreeMap<GpuType, u32>,
    ) -> Result<(), Fault> {
        let fits = |on: &Allotment| capacity.get(&on.gpu_type).is_some_and(|&n| n >= on.size);
        let rows = || self.phases.last().into_iter().flat_map(|phase| phase.speeds.iter());
        let mut asked_for = rows().map(|row| &row.allotment).filter(|on| on.size == self.gpus);
        let (job, profile, size) = (self.name.clone(), profile.into(), self.gpus);
        if !self.rigid {
            let some_fit = rows().any(|row| fits(&row.allotment));
            some_fit.then_some(()).ok_or(Fault::NothingFits { job, profile })
        } else if asked_for.clone().next().is_none() {
            Err(Fault::SizeNotInProfile { job, profile, size })
        } else {
            let offered = asked_for.any(|on| fits(on) && self.duration_on(on).is_some());
            offered.then_some(()).ok_or(Fault::SizeNotOffered { job, size })
        }
    }
}
