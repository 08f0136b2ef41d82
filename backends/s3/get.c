/*
 * GET. A download remembers how far it has come, and each request asks for the rest of the same
 * version. So a retry resumes, and a hedge (a second request for the same bytes) can run beside a
 * slow one. Only bytes past that point reach the sink, whichever request brings them.
 */
#include "backends/s3/request.h"
#include "util/text.h"

#include <inttypes.h>
#include <string.h>

/* A download is slow if it gains less than HEDGE_GAIN in several times the usual latency. */
#define HEDGE_GAIN (64 * KIB)
#define HEDGE_FACTOR 5
#define MIN_HEDGE_DELAY (500 * MILLISECOND)
#define MAX_HEDGE_DELAY (2 * SECOND)
#define INITIAL_HEDGE_DELAY SECOND
/* Of two requests, the one that falls this far behind is dropped. */
#define HEDGE_LEAD MIB
/* When everything is slow, more requests do harm: allow one hedge in 20, after a burst of 8. */
#define HEDGE_COST 20
#define HEDGE_DEBT_MAX (8 * HEDGE_COST)

struct download {
	const struct remote_range *range;
	struct remote_object *object;
	char etag[REMOTE_ETAG_SIZE]; /* empty until the version is known */
	bool described;              /* object is filled in, and end is final */
	uint64_t next, end;
};

struct stream {
	struct http_transfer transfer;
	struct s3 *s3;
	struct download *download;
	uint64_t at; /* where in the object the next byte that comes belongs */
	bool dropped;
};

static int64_t hedge_delay(struct s3 *s3)
{
	pthread_mutex_lock(&s3->lock);
	int64_t time =
	        s3->average_latency ? HEDGE_FACTOR * s3->average_latency : INITIAL_HEDGE_DELAY;

	pthread_mutex_unlock(&s3->lock);
	return time < MIN_HEDGE_DELAY   ? MIN_HEDGE_DELAY
	       : time > MAX_HEDGE_DELAY ? MAX_HEDGE_DELAY
	                                : time;
}

static void note_latency(struct s3 *s3, int64_t latency)
{
	pthread_mutex_lock(&s3->lock);
	int64_t change = latency - s3->average_latency;

	/*
	 * The average rises faster than it falls, so that a burst of our own requests causes no
	 * hedges.
	 */
	s3->average_latency += !s3->average_latency ? change
	                       : change > 0         ? change / 4
	                                            : change / 16;
	s3->hedge_debt -= s3->hedge_debt > 0;
	pthread_mutex_unlock(&s3->lock);
}

static bool pay_for_hedge(struct s3 *s3)
{
	pthread_mutex_lock(&s3->lock);
	bool allowed = s3->hedge_debt + HEDGE_COST <= HEDGE_DEBT_MAX;

	if (allowed)
		s3->hedge_debt += HEDGE_COST;
	pthread_mutex_unlock(&s3->lock);
	return allowed;
}

/* Checks all that If-Match and Range ask for, because a server or a proxy may ignore them. */
static int begin(struct http_transfer *transfer)
{
	struct stream *stream = CONTAINER_OF(transfer, struct stream, transfer);
	struct download *download = stream->download;
	const struct reply_head *head = &transfer->head;
	struct remote_object object;

	note_latency(stream->s3, clock_now() - transfer->started_at);
	if (reply_object(head, &object))
		return -EBADMSG;
	if (download->etag[0] && strcmp(download->etag, object.etag) != 0)
		return -ESTALE;
	if (download->described && object.size != download->object->size)
		return -EBADMSG;
	uint64_t end = download->range->etag ? download->end : object.size;

	*download->object = object;
	if (end > object.size)
		return -ESTALE;
	if (!download->range->etag && end > download->range->length)
		return -EFBIG;
	stream->at = head->status == 206 ? head->first : 0;
	if (head->status == 206 && (head->first > download->next || head->last + 1 < end))
		return -EBADMSG;
	text_copy(download->etag, sizeof(download->etag), object.etag);
	download->end = end;
	download->described = true;
	return 0;
}

static int receive(struct http_transfer *transfer, const char *data, size_t length)
{
	struct stream *stream = CONTAINER_OF(transfer, struct stream, transfer);
	struct download *download = stream->download;
	const struct remote_sink *sink = download->range->sink;
	uint64_t from = stream->at, to = min_u64(from + length, download->end);

	stream->at += length;
	if (to > download->next) {
		int err = sink->write(sink->context, download->next, data + (download->next - from),
		                      to - download->next);

		if (err)
			return err;
		download->next = to;
	}
	return stream->at > download->end ? -ECANCELED : 0; /* the rest was not asked for */
}

static bool is_complete(const struct download *download)
{
	return download->described && download->next == download->end;
}

static int start(struct s3_request *request, CURLM *session, struct stream *stream)
{
	struct download *download = request->context;
	char range[64], etag[REMOTE_ETAG_SIZE + 2];

	request->header_count = 0;
	if (download->etag[0]) {
		text_format(range, sizeof(range), "bytes=%" PRIu64 "-%" PRIu64, download->next,
		            download->end - 1);
		text_format(etag, sizeof(etag), "\"%s\"", download->etag);
		s3_add_header(request, "range", range);
		s3_add_header(request, "if-match", etag);
	}
	*stream = (struct stream){.s3 = request->s3, .download = download, .at = download->next};
	int err = s3_prepare(request, &stream->transfer);

	request->header_count = 0;
	if (err) {
		http_release(&stream->transfer);
		return err;
	}
	stream->transfer.begin = begin;
	stream->transfer.receive = receive;
	http_start(request->s3->pool, session, &stream->transfer);
	return 0;
}

/* Returns the stream whose result decides the attempt, or NULL while one may still succeed. */
static struct stream *deciding_stream(const struct download *download, struct stream *streams,
                                      size_t count)
{
	size_t done = 0;

	for (size_t i = 0; i < count; i++) {
		const struct http_transfer *transfer = &streams[i].transfer;
		bool final = transfer->local_err ? transfer->err != -EBADMSG && !streams[i].dropped
		                                 : transfer->head.status / 100 == 4;

		if (transfer->done && (is_complete(download) || final))
			return &streams[i];
		done += transfer->done;
	}
	return done == count ? &streams[streams[0].dropped] : NULL;
}

static void drop_slower(CURLM *session, struct stream streams[2])
{
	for (size_t i = 0; i < 2; i++) {
		struct stream *stream = &streams[i], *other = &streams[!i];

		if (stream->transfer.done || other->transfer.done ||
		    stream->at + HEDGE_LEAD > other->at)
			continue;
		stream->dropped = true;
		http_stop(session, &stream->transfer, -ECANCELED);
	}
}

static bool start_hedge_if_slow(struct s3_request *request, CURLM *session, struct stream *hedge,
                                int64_t waited)
{
	struct s3 *s3 = request->s3;

	if (waited < MIN_HEDGE_DELAY || waited < hedge_delay(s3) || is_complete(request->context) ||
	    !pay_for_hedge(s3) || start(request, session, hedge))
		return false;
	meter_count_hedge(&s3->remote.meter);
	return true;
}

/* Runs the first stream, and a second if that is slow. Returns the one that decides. */
static struct stream *race(struct s3_request *request, CURLM *session, struct stream streams[2],
                           size_t *count)
{
	const struct download *download = request->context;
	struct http_transfer *const transfers[] = {&streams[0].transfer, &streams[1].transfer};
	int64_t gained_at = clock_now();
	uint64_t gained_to = download->next;
	struct stream *result;

	while (!(result = deciding_stream(download, streams, *count))) {
		int err = cancel_check(request->call->cancel);

		for (size_t i = 0; err && i < *count; i++)
			http_stop(session, transfers[i], err);
		if (err)
			continue;
		if (download->next - gained_to >= HEDGE_GAIN) {
			gained_to = download->next;
			gained_at = clock_now();
		}
		if (*count == 2)
			drop_slower(session, streams);
		else if (start_hedge_if_slow(request, session, &streams[1],
		                             clock_now() - gained_at))
			*count = 2;
		http_step(session, transfers, *count);
	}
	return result;
}

static int conclude(struct s3_request *request, struct http_transfer *transfer)
{
	const struct download *download = request->context;
	const struct remote_range *range = download->range;
	struct problem *problem = &request->call->problem;

	if (is_complete(download))
		return 0;
	if (!transfer->err && transfer->head.status / 100 == 2)
		transfer->err = -EBADMSG; /* the reply ended cleanly, but too soon */
	int err = s3_interpret(request, transfer);

	if (err == -EFBIG)
		return problem_set(problem, err, "%s has %" PRIu64 " bytes, more than expected",
		                   range->key, download->object->size);
	return err == -ESTALE ? remote_stale(request->call, range->key) : err;
}

static int attempt(struct s3_request *request)
{
	CURLM *session = http_session_get(request->s3->pool);
	struct stream streams[2];
	size_t count = 1;
	int err = session ? start(request, session, &streams[0]) : -ENOMEM;

	if (!err) {
		struct stream *result = race(request, session, streams, &count);

		err = conclude(request, &result->transfer);
		for (size_t i = 0; i < count; i++) {
			struct http_transfer *transfer = &streams[i].transfer;
			bool lost = transfer->done && !streams[i].dropped && &streams[i] != result;

			http_stop(session, transfer, -ECANCELED);
			s3_count(request, transfer, lost ? transfer->err : err);
			http_release(transfer);
		}
	}
	if (session)
		http_session_put(request->s3->pool, session);
	return err;
}

int s3_get(struct remote *remote, struct remote_call *call, const struct remote_range *range,
           struct remote_object *out)
{
	struct download download = {.range = range,
	                            .object = out,
	                            .next = range->offset,
	                            .end = range->offset + range->length};
	struct s3_request request = {.kind = REMOTE_KIND_get,
	                             .policy = S3_READ,
	                             .method = "GET",
	                             .key = range->key,
	                             .attempt = attempt,
	                             .context = &download};

	if (range->etag && reply_etag(range->etag, download.etag))
		return remote_stale(call, range->key); /* no version has such a tag */
	int err = s3_perform(s3_of(remote), call, &request);

	/* The sink has the start of one version, and cannot be given another. */
	if (err == -ESTALE && !range->etag)
		return problem_set(&call->problem, -EAGAIN, "%s changed while it was being read",
		                   range->key);
	return refused_if_unsupported(err);
}
