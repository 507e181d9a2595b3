//! Tests of writers at several real servers at once, while links are cut. Every server must end
//! with the same history, with each writer's records in its order.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tidepost_tests::process::{Server, wait_until};
use tidepost_tests::proxy::Line;

use crate::http::{expect, header, post};
use crate::{DRAIN, trio};

const LOG: &str = "log@north";

#[test]
fn three_servers_append_through_cut_links_and_end_with_one_history_in_each_writers_order() {
    let (servers, proxies) = trio();
    servers[0].ok(&["create", LOG]);
    let (is_done, north) = (AtomicBool::new(false), &servers[0]);
    let write = |server: &Server| {
        let numbers = (0..).take_while(|_| !is_done.load(Ordering::Relaxed));
        let statuses = numbers.map(|n| {
            post(server, LOG, &format!("[[{:?}, {n}]]", server.name)).send().unwrap().status()
        });
        statuses.map(|status| status.as_u16()).collect::<Vec<_>>()
    };
    let answers = thread::scope(|scope| {
        let writers = servers.each_ref().map(|server| scope.spawn(|| write(server)));
        // The cuts have their own thread, so that a failure in them still ends the writers.
        let cuts = scope.spawn(|| {
            for (server, proxy) in servers[1..].iter().zip(&proxies).cycle().take(8) {
                let before = north.version(LOG);
                wait_until("more commits", || server.version(LOG) > before + 20);
                proxy.set(Line { refuses: true, ..Line::default() });
                proxy.cut();
                wait_until("a backlog", || {
                    server.status()["peers"][0]["outbound"].as_u64() > Some(10)
                });
                proxy.set(Line::default());
            }
        });
        let cuts = cuts.join();
        is_done.store(true, Ordering::Relaxed);
        cuts.map(|()| writers.map(|writer| writer.join().unwrap())).unwrap()
    });
    [1, 2, 0].into_iter().for_each(|n| drop(servers[n].ok(DRAIN)));

    let history = north.ok(&["read", LOG]);
    let records: Vec<(String, usize)> =
        history.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (server, answers) in servers.iter().zip(answers) {
        assert!(answers.iter().all(|status| [202, 204].contains(status)), "{answers:?}");
        assert_eq!(answers.contains(&202), server.name != "north");
        assert!(
            records
                .iter()
                .filter(|(writer, _)| *writer == server.name)
                .map(|(_, n)| *n)
                .eq(0..answers.len())
        );
        assert!(server.ok(&["read", LOG]) == history);
        assert_eq!(server.json(&["streams"]), north.json(&["streams"]));
    }
}

#[test]
fn of_several_appends_for_one_tail_exactly_one_wins() {
    let (servers, _proxies) = trio();
    let mut tail =
        header(&expect(post(&servers[0], "log?create=true", "0"), 204), "stream-next-offset");
    for round in 1..=10 {
        let append = |server| {
            post(server, LOG, "1").header("if-match", format!("\"{tail}\"")).send().unwrap()
        };
        let mut answers = thread::scope(|scope| {
            let writers: Vec<_> = servers
                .iter()
                .cycle()
                .take(9)
                .map(|server| scope.spawn(|| append(server)))
                .collect();
            writers.into_iter().map(|writer| writer.join().unwrap()).collect::<Vec<_>>()
        });
        answers.sort_by_key(|answer| answer.status());
        let statuses: Vec<_> = answers.iter().map(|answer| answer.status().as_u16()).collect();
        assert_eq!(statuses, [204, 412, 412, 412, 412, 412, 412, 412, 412]);
        tail = header(&answers[0], "stream-next-offset");
        assert!(answers.iter().all(|answer| header(answer, "stream-next-offset") == tail));
        assert_eq!(servers[0].version(LOG), round + 1);
    }
}
