BUILD ?= build
CFLAGS ?= -O2 -g
PACKAGES := fuse3 liburing libcurl libxxhash sqlite3 libcrypto expat jansson libmicrohttpd
ALL_CFLAGS = -std=c17 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -I. -pthread -fPIC -Wall -Wextra \
	$(shell pkg-config --cflags $(PACKAGES)) $(CFLAGS)
LIBS = -pthread -Wl,--as-needed $(shell pkg-config --libs $(PACKAGES)) -lm

objects = $(patsubst %.c,$(BUILD)/%.o,$(wildcard $(addsuffix /*.c,$1)))

all: $(BUILD)/tierfs

$(BUILD)/tierfs: $(call objects,fs cache backends backends/s3 util)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
