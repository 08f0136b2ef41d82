#include "tests/support/s3_server.h"

#include "tests/support/bucket.h"
#include "tests/support/check.h"
#include "tests/support/janitor.h"
#include "tests/support/process.h"
#include "tests/support/scratch.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static char minio_launcher[PATH_MAX];

/* Tests start in the project's root, and some leave it. */
__attribute__((constructor)) static void find_minio_launcher(void)
{
	if (!realpath("tools/setup/start-minio", minio_launcher))
		minio_launcher[0] = '\0';
}

static struct process *start_minio(const char *folder, int port)
{
	assert_that(minio_launcher[0], "run the tests from the project's root");
	return process_start(&(struct command){
	        .words = WORDS(minio_launcher, folder, strf("%d", port)),
	        .environment = WORDS(strf("AWS_ACCESS_KEY_ID=%s", TEST_ACCESS_KEY),
	                             strf("AWS_SECRET_ACCESS_KEY=%s", TEST_SECRET_KEY),
	                             "MINIO_API_ODIRECT=off", "MINIO_API_REQUESTS_MAX=1000"),
	});
}

static struct process *start_moto(const char *folder, int port)
{
	return process_start(&(struct command){
	        .words = WORDS("moto_server", "-H", "127.0.0.1", "-p", strf("%d", port)),
	        .folder = folder,
	});
}

static struct process *start_garage(const char *folder, int port)
{
	const char *config = strf("%s/garage.toml", folder);
	int rpc_port = free_port();

	write_text(config,
	           strf("metadata_dir = \"%s/meta\"\ndata_dir = \"%s/data\"\n"
	                "db_engine = \"sqlite\"\nreplication_factor = 1\n"
	                "rpc_bind_addr = \"127.0.0.1:%d\"\n"
	                "rpc_public_addr = \"127.0.0.1:%d\"\nrpc_secret = \"%s\"\n"
	                "[s3_api]\ns3_region = \"%s\"\napi_bind_addr = \"127.0.0.1:%d\"\n",
	                folder, folder, rpc_port, rpc_port, TEST_SECRET_KEY, TEST_REGION, port));
	struct process *server = process_start(&(struct command){
	        .words = WORDS("garage", "-c", config, "server"),
	        .environment = WORDS("RUST_LOG=warn"),
	});

	wait_until(!process_running(server) ||
	           run_program("garage", "-c", config, "status").status == 0);
	/* The caller tries again, on other ports, if the server has exited. */
	if (!process_running(server))
		return server;
	const char *node = succeeds(run_program("garage", "-c", config, "node", "id", "-q"));

	succeeds(run_program("garage", "-c", config, "layout", "assign", "-z", "here", "-c", "10G",
	                     strf("%.16s", node)));
	succeeds(run_program("garage", "-c", config, "layout", "apply", "--version", "1"));
	succeeds(run_program("garage", "-c", config, "key", "import", "--yes", "-n", "test",
	                     TEST_ACCESS_KEY, TEST_SECRET_KEY));
	succeeds(run_program("garage", "-c", config, "key", "allow", "--create-bucket",
	                     TEST_ACCESS_KEY));
	return server;
}

static const char *port_flag(const char *name)
{
	return strf("-%s=%d", name, free_port());
}

static struct process *start_weed(const char *folder, int port)
{
	const char *config = strf("%s/s3.json", folder);

	write_text(config,
	           "{\"identities\": [{\"name\": \"test\", \"credentials\": [{\"accessKey\": "
	           "\"" TEST_ACCESS_KEY "\", \"secretKey\": \"" TEST_SECRET_KEY "\"}], "
	           "\"actions\": [\"Admin\", \"Read\", \"Write\", \"List\"]}]}");
	return process_start(&(struct command){
	        .words = WORDS("weed", "server", strf("-dir=%s", folder), "-ip=127.0.0.1",
	                       "-ip.bind=127.0.0.1", "-master.telemetry=false",
	                       "-master.peers=none", port_flag("master.port"),
	                       port_flag("master.port.grpc"), port_flag("volume.port"),
	                       port_flag("volume.port.grpc"), "-filer", port_flag("filer.port"),
	                       port_flag("filer.port.grpc"), "-s3", strf("-s3.port=%d", port),
	                       port_flag("s3.port.grpc"), "-s3.port.iceberg=0",
	                       strf("-s3.config=%s", config), "-master.volumeSizeLimitMB=256",
	                       "-volume.max=2000", strf("-filer.localSocket=%s/filer.sock", folder),
	                       strf("-s3.localSocket=%s/s3.sock", folder)),
	        .folder = folder,
	});
}

static const struct kind {
	const char *name, *program;
	struct process *(*start)(const char *folder, int port);
} kinds[] = {
        {"minio", "minio", start_minio},
        {"garage", "garage", start_garage},
        {"weed", "weed", start_weed},
        {"moto", "moto_server", start_moto},
};

static const struct kind *kind_named(const char *name)
{
	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		if (strcmp(kinds[i].name, name) == 0)
			return &kinds[i];
	test_fail("no S3 server is called %s: use minio, garage, weed or moto", name);
}

/* The server passes from this test's janitor to one that waits for the whole program to end. */
static int launch(const struct kind *kind, const char *home, bool (*answers)(int port))
{
	struct janitor *keeper = janitor_start(getppid(), home);

	/* Someone else may take the port between our look and the server's bind. */
	for (int attempt = 0;; attempt++) {
		char *folder = (char *)strf("%s/XXXXXX", home);
		int port = free_port();

		assert_that(mkdtemp(folder), "%s", strerror(errno));
		struct process *server = kind->start(folder, port);

		show_on_failure(server->err_path);
		wait_until(!process_running(server) || answers(port));
		if (process_running(server)) {
			janitor_add_process(keeper, server->pid);
			janitor_drop_process(test_janitor(), server->pid);
			return port;
		}
		assert_that(attempt < 3, "%s does not start", kind->program);
	}
}

/* With its start time, the runner's pid names this run and no earlier one. */
static const char *runner_name(void)
{
	const char *status = read_text(strf("/proc/%d/stat", getppid()));
	const char *field = status ? strrchr(status, ')') : NULL;

	for (int number = 2; field && number < 22; number++)
		field = strchr(field + 1, ' ');
	assert_that(field);
	return strf("%d-%llu", getppid(), strtoull(field, NULL, 10));
}

int s3_server_port(const char *server, bool (*answers)(int port))
{
	const struct kind *kind = kind_named(server);
	const char *home = strf("/var/tmp/tierfs-%s-%s", server, runner_name());
	const char *port_file = strf("%s/port", home);
	struct stat status;

	if (!find_program(kind->program))
		test_skip("%s is not installed", kind->program);
	assert_that(mkdir(home, 0700) == 0 || errno == EEXIST, "%s", strerror(errno));
	int lock = assert_sys(open(home, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));

	assert_sys(fstat(lock, &status));
	assert_that(status.st_uid == geteuid(), "%s is someone else's", home);
	assert_sys(flock(lock, LOCK_EX));
	if (!path_exists(port_file)) {
		if (strcmp(server, "moto") == 0)
			(void)fprintf(stderr, "Using moto as a stand-in for a real S3 server.\n");
		write_text(port_file, strf("%d", launch(kind, home, answers)));
	}
	assert_sys(flock(lock, LOCK_UN));
	close(lock);
	const char *port = read_text(port_file);

	assert_that(port);
	return (int)strtol(port, NULL, 10);
}
