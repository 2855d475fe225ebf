//! What this user may ask for: their groups, associations and QOS, from `id` and `sacctmgr`.

use std::collections::BTreeMap;
use std::env;

use itertools::{Itertools, chain};

use crate::{Limit, Limits, Partition, SlurmConf, SlurmError, tool};

const ASSOCIATION: &str = "Cluster,DefaultAccount,Account,Partition,QOS,DefaultQOS,MaxWall,MaxJobs,\
    MaxSubmit,MaxTRES,MaxTRESPerNode,GrpJobs,GrpTRES";
const QOS: &str = "Name,Flags,Preempt,MaxWall,MaxJobsPU,MaxSubmitPU,MaxTRES,MaxTRESPerNode,GrpJobs,\
    GrpTRES,MaxTRESPU,MaxTRESPA,MaxJobsPA,MinTRES";
const PARTITION_LIMITS: [&str; 5] =
    ["MaxTime", "MaxNodes", "MaxCPUsPerNode", "MaxMemPerNode", "MaxMemPerCPU"];

#[derive(Default)]
pub struct User {
    groups: Vec<String>,
    /// These two are empty where Slurm enforces no associations.
    associations: Vec<Record>,
    qos: Vec<Record>,
    has_limits: bool,
    /// Why the associations are unknown, at a site that has them.
    pub obstacle: Option<SlurmError>,
}

/// The account, QOS and limits under which a user's job runs in a partition.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub account: Option<String>,
    /// The QOS that the job has to name, since the partition does not take the default one.
    pub needed_qos: Option<String>,
    pub has_preemptible_qos: bool,
    pub limits: Limits,
}

/// A row from `sacctmgr`.
struct Record(BTreeMap<&'static str, String>);

impl Record {
    async fn list(what: &[&str], columns: &'static str) -> Result<Vec<Self>, SlurmError> {
        let format = format!("format={columns}");
        let arguments = [&["--noheader", "--parsable2", "show"], what, &[&format]].concat();
        let text = tool::call("sacctmgr", &arguments).await?;
        let rows = text.lines().filter(|row| row.split('|').count() == columns.split(',').count());
        let record = |row: &str| columns.split(',').zip(row.split('|').map(Into::into)).collect();
        Ok(rows.map(record).map(Self).collect())
    }

    fn get(&self, column: &str) -> &str {
        self.0.get(column).map_or("", String::as_str)
    }

    fn lists(&self, column: &str, name: &str) -> bool {
        self.get(column).split(',').contains(name)
    }

    fn limits(&self, source: &str) -> Vec<Limit> {
        let is_limit = |key: &str| ["Max", "Min", "Grp"].iter().any(|it| key.starts_with(it));
        let columns = self.0.iter().filter(|(key, _)| is_limit(key));
        columns.flat_map(|(key, text)| Limit::parse(source, key, text)).collect()
    }
}

impl User {
    pub async fn query(conf: &SlurmConf) -> Self {
        let groups = tool::call("id", &["-Gn"]).await.unwrap_or_default();
        let mut user = Self {
            groups: groups.split_whitespace().map(Into::into).collect(),
            has_limits: conf.mentions("AccountingStorageEnforce", "limits"),
            ..Self::default()
        };
        if conf.mentions("AccountingStorageEnforce", "associations") {
            user.obstacle = user.read_accounting(conf.get("ClusterName")).await.err();
        }
        user
    }

    async fn read_accounting(&mut self, cluster: Option<&str>) -> Result<(), SlurmError> {
        let name = format!("name={}", tool::call("id", &["-un"]).await?.trim());
        self.associations = Record::list(&["user", &name, "withassoc"], ASSOCIATION).await?;
        self.associations.retain(|it| cluster.is_none_or(|name| it.get("Cluster") == name));
        self.qos = Record::list(&["qos"], QOS).await?;
        Ok(())
    }

    /// For a job with this `--account` and `--qos`. The error says why it is kept out.
    pub fn access(
        &self,
        partition: &Partition,
        account: Option<&str>,
        qos: Option<&str>,
    ) -> Result<Access, String> {
        let given = |option: Option<&str>, variable| {
            option.map(String::from).or(env::var(variable).ok()).map(|it| it.to_lowercase())
        };
        let default_account = self.associations.first().map(|it| it.get("DefaultAccount").into());
        let account = given(account, "SBATCH_ACCOUNT").or(default_account);
        if let Some(state) = partition.get("State").filter(|&state| state != "UP") {
            return Err(format!("it is {state}"));
        } else if partition.get("RootOnly") == Some("YES") {
            return Err("it is for root only".into());
        } else if !chain(&self.groups, [&String::new()]).any(|it| partition.admits("Groups", it)) {
            return Err("it is for Unix groups that you are not in".into());
        } else if let Some(name) = account.as_ref().filter(|it| !partition.admits("Accounts", it)) {
            return Err(format!("it does not take the account {name}"));
        }
        let mut access = Access { account, ..Access::default() };
        if let Some(association) = self.association(partition, access.account.as_deref())? {
            self.apply(association, partition, given(qos, "SBATCH_QOS"), &mut access)?;
        }
        let source = format!("partition {}", partition.name);
        let limits = |key| Limit::parse(&source, key, partition.get(key).unwrap_or_default());
        // Slurm takes a memory limit of 0 for none.
        let own = PARTITION_LIMITS.into_iter().flat_map(limits).filter(|limit| limit.value > 0);
        access.limits.0.extend(own);
        Ok(access)
    }

    fn association(
        &self,
        partition: &Partition,
        account: Option<&str>,
    ) -> Result<Option<&Record>, String> {
        let Some(account) = account.filter(|_| !self.associations.is_empty()) else {
            return Ok(None);
        };
        let find = |name: &str| {
            let mut all = self.associations.iter();
            all.find(|it| it.get("Account") == account && it.get("Partition") == name)
        };
        find(&partition.name).or_else(|| find("")).map(Some).ok_or_else(|| {
            let yours = self.associations.iter().map(|it| it.get("Account")).unique().join(", ");
            format!("you cannot charge the account {account} there (yours: {yours})")
        })
    }

    fn apply(
        &self,
        association: &Record,
        partition: &Partition,
        named: Option<String>,
        access: &mut Access,
    ) -> Result<(), String> {
        let own = association.get("QOS");
        let default = match association.get("DefaultQOS") {
            "" if !own.is_empty() && !own.contains(',') => own,
            "" => "normal",
            name => name,
        };
        let choices = match &named {
            Some(name) => vec![name.as_str()],
            None => chain([default], own.split_terminator(',')).collect(),
        };
        let mut choices = choices.into_iter();
        let is_usable = |name: &&str| {
            (own.is_empty() || association.lists("QOS", name)) && partition.admits("Qos", name)
        };
        let name = choices.find(is_usable).ok_or_else(|| match &named {
            Some(name) => format!("you cannot use the QOS {name} there (yours: {own})"),
            None => format!("it takes none of your QOS ({own})"),
        })?;
        access.needed_qos = (named.is_none() && name != default).then(|| name.into());
        access.has_preemptible_qos = self.qos.iter().any(|other| other.lists("Preempt", name));

        // The first to set a limit decides: see "Hierarchy" in Slurm's resource_limits.html.
        let qos = |name| self.qos.iter().find(|qos| Some(qos.get("Name")) == name);
        let mut order = [qos(partition.get("QoS")), qos(Some(name))];
        if qos(Some(name)).is_some_and(|qos| qos.lists("Flags", "OverPartQOS")) {
            order.reverse();
        }
        let of_qos = |qos: &Record| qos.limits(&format!("QOS {}", qos.get("Name")));
        let place = ["Account", "Partition"].map(|column| association.get(column)).join(" ");
        let all = order.into_iter().flatten().flat_map(of_qos);
        let all = all.chain(association.limits(&format!("your association {}", place.trim())));
        let kind = |limit: &Limit| (limit.key.trim_end_matches("PU"), limit.resource.clone());
        access.limits = Limits(all.unique_by(kind).filter(|_| self.has_limits).collect());
        Ok(())
    }
}
