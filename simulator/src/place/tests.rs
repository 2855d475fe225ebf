use std::fs;

use ebbtide_scheduler::placement::Settings;

use super::*;

const NODES: &str = "node,cpu_milli,memory_mib,gpus,gpu_type,gpu_memory_mib\n\
                     small,8000,32768,1,T4,16000\n\
                     large,32000,131072,3,A100,40000\n";
const HEADER: &str =
    "request,cpu_milli,memory_mib,gpus,gpu_share_milli,gpu_memory_mib,gpu_types,priority\n";

fn read(nodes: &str, requests: &str) -> Result<PlacementInput, String> {
    let folder = tempfile::tempdir().unwrap();
    let [nodes_file, requests_file] = ["n.csv", "r.csv"].map(|name| folder.path().join(name));
    fs::write(&nodes_file, nodes).unwrap();
    fs::write(&requests_file, format!("{HEADER}{requests}")).unwrap();
    let prefix = format!("{}/", folder.path().display());
    PlacementInput::read(&nodes_file, &requests_file)
        .map_err(|e| e.to_string().replace(&prefix, ""))
}

fn place(requests: &str, batch: usize) -> (String, PlacementSummary) {
    let input = read(NODES, requests).unwrap();
    let placement = input.place(Placer::new(Settings::default()), batch.try_into().unwrap());
    let mut csv = Vec::new();
    placement.write_csv(&mut csv).unwrap();
    (String::from_utf8(csv).unwrap(), placement.summary())
}

#[test]
fn a_request_takes_its_totals_on_one_node_even_if_they_do_not_divide_by_its_gpus() {
    let (csv, summary) = place("a,32000,131072,3\nb,8.0E+03,0.0,0\n", 1);
    assert_eq!(csv, "request,node,devices\na,large,0;1;2\nb,small,\n");
    let expected = Allocated { gpu: Some(75.0), cpu: Some(100.0), memory: Some(80.0) };
    assert_eq!(summary.allocated_pct, expected);
}

#[test]
fn gpu_memory_and_types_narrow_the_choice() {
    let (csv, summary) = place("a,0,0,1,,20000\nb,0,0,1,500,,v100;t4\nc,0,0,1,,,h100\n", 1);
    assert_eq!(csv, "request,node,devices\na,large,0\nb,small,0\n");
    let expected = TurnedAway {
        request: "c".into(),
        priority: 0,
        asked_pct: Some(50.0),
        never_fits: true,
        reason: "no GPU is of type h100; the cluster offers A100, T4".into(),
    };
    assert_eq!(summary.turned_away, [expected]);
}

#[test]
fn priority_decides_only_among_requests_that_arrive_together() {
    let loser = |batch| place("low,0,0,3,,,,0\nhigh,0,0,2,,,,1\n", batch).1.turned_away.remove(0);
    assert_eq!([loser(1).request, loser(2).request], ["high", "low"]);
}

#[test]
fn a_name_does_not_become_a_formula() {
    assert_eq!(place("=1+1,0,0,3\n", 1).0, "request,node,devices\n'=1+1,large,0;1;2\n");
}

#[test]
fn a_bad_value_is_refused_with_its_file_and_line() {
    for (row, expected) in [
        ("b,-1,0,1", "`cpu_milli` is `-1`; it must be a whole number from 0 to 1000000000"),
        ("b,8.000,0,1", "`cpu_milli` is `8.000`; it must be a whole number from 0 to 1000000000"),
        ("b,0,0,0.5", "`gpus` is `0.5`; it must be a whole number from 0 to 1024"),
        ("b,0,0,0,500", "`gpus` is `0`; it must be 1 or more if part of a GPU is asked for"),
        ("b,0,0,1,0", "`gpu_share_milli` is `0`; it must be from 1 to 1000, unless gpus is 0"),
        ("b,0,0,1,5,9", "`gpu_share_milli` is `5`; it must be empty beside gpu_memory_mib"),
        (
            "Sum,0,0,1",
            "`request` is `Sum`; it must be another name; remove the row if it sums up the others",
        ),
        ("a,0,0,1", "`request` is `a`; it must be a name that no earlier row has"),
    ] {
        let error = read(NODES, &format!("a,0,0,1\n{row}\n")).unwrap_err();
        assert_eq!(error, format!("r.csv:3: {expected}"));
    }
    let error = read("node,cpu_milli,memory_mib,gpus\n", "").unwrap_err();
    assert_eq!(error, "n.csv: there are no nodes; add a row for each below the header");
}
